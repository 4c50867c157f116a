"""Sends JSON over HTTP to a teacher's server, with retries."""

import ipaddress
import os
from typing import Any
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from distill.util.errors import DistillError

KEY = "DISTILL_TEACHER_KEY"
KEY_OVER_HTTP = "DISTILL_TEACHER_KEY_OVER_HTTP"
MOST_REQUESTS = 128  # at once

_RETRY = urllib3.Retry(
    total=8,
    read=2,
    retry_after_max=60,
    backoff_factor=0.5,
    backoff_max=60,
    backoff_jitter=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
_FIRST_TIMEOUT = 20
_TIMEOUT = urllib3.Timeout(connect=10, read=600)


class Refused(DistillError):
    """The server understood the request, and will not answer it."""


class Client:
    def __init__(self, url: str) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query:
            raise DistillError(
                "--teacher-url is not a plain HTTP address. Give one like "
                f"http://127.0.0.1:8000/v1, and put any key in ${KEY}."
            )
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        key = os.environ.get(KEY, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise DistillError(f"${KEY} is not one line of ASCII. Set it to the key alone.")
        in_the_clear = parts.scheme == "http" and not _is_loopback(parts.host)
        if key and in_the_clear and os.environ.get(KEY_OVER_HTTP) != "1":
            raise DistillError(
                f"${KEY} would go to {parts.host} unencrypted. Use https or an SSH tunnel, or "
                f"unset the key. On a network that you trust, set {KEY_OVER_HTTP}=1."
            )
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._pool = _pool_for(parts)
        self._reached = False

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """A server that has never answered is not waited for: its address is probably wrong."""
        try:
            reply = self._pool.request(
                "POST" if body else "GET",
                self.url + route,
                json=body,
                headers=self._headers,
                retries=_RETRY if self._reached else _RETRY.new(connect=1),
                timeout=_TIMEOUT if self._reached else _FIRST_TIMEOUT,
                redirect=False,
            )
        except urllib3.exceptions.HTTPError as error:
            raise DistillError(
                f"{self.url} did not answer ({getattr(error, 'reason', error)}). "
                "Check the server, then repeat the command to go on."
            ) from None
        self._reached = True
        if reply.status in (401, 403):
            raise DistillError(f"{self.url} wants a valid key. Put it in ${KEY}.")
        if location := reply.get_redirect_location():
            raise Refused(
                f"{self.url}{route} redirects to {location[:300]}, and neither prompts nor keys "
                "follow a redirect. If that is the teacher, give its address as --teacher-url."
            )
        text = reply.data[:300].decode(errors="replace")
        said = f"{self.url}{route} answered {reply.status}: {text}"
        if reply.status in _RETRY.status_forcelist:
            raise DistillError(f"{said}. Check the server, then repeat the command to go on.")
        if reply.status != 200:
            raise Refused(f"{said}. Check the address, and the server's limits.")
        try:
            return reply.json()
        except ValueError:
            raise Refused(f"{said}. Give the address of an OpenAI-compatible server.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _pool_for(url: urllib3.util.Url) -> urllib3.PoolManager:
    """Follows $HTTPS_PROXY, $HTTP_PROXY and $NO_PROXY. A proxy can't reach this machine's own."""
    given = getproxies().get(url.scheme or "")
    if not given or _is_loopback(url.host or "") or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager(maxsize=MOST_REQUESTS)
    try:
        proxy = urllib3.util.parse_url(given if "://" in given else f"http://{given}")
        login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
        address = proxy._replace(auth=None).url
        return urllib3.ProxyManager(address, proxy_headers=login, maxsize=MOST_REQUESTS)
    except ValueError:
        raise DistillError(
            f"${url.scheme}_proxy is not an HTTP proxy's address. Correct it, or add {url.host} to "
            "$no_proxy."
        ) from None
