"""Sends JSON over HTTP to a teacher's server, with retries."""

import ipaddress
import os
import random
import ssl
import time
from typing import Any

import httpx

from distill.util.errors import DistillError

KEY = "DISTILL_TEACHER_KEY"
KEY_OVER_HTTP = "DISTILL_TEACHER_KEY_OVER_HTTP"
MOST_REQUESTS = 128  # at once

_RETRIES = 8
_LOST_REPLIES = 2  # A request that the server has read may be what brings it down.
_FIRST_WAIT = 0.5  # seconds
_LONGEST_WAIT = 60
_BUSY = (408, 429, 500, 502, 503, 504)
_UNREACHED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_FIRST_TIMEOUT = 20
_TIMEOUT = httpx.Timeout(600, connect=10)


class Refused(DistillError):
    """The server understood the request, and will not answer it."""


class Client:
    def __init__(self, url: str) -> None:
        try:
            parts = httpx.URL(url)
        except httpx.InvalidURL:
            parts = httpx.URL()
        if parts.scheme not in ("http", "https") or not parts.host or parts.userinfo or parts.query:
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
        self._http = _session_for(parts.host)
        self._http.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        self._reached = False

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            reply = self._request(self.url + route, body)
        except httpx.HTTPError as error:
            raise DistillError(
                f"{self.url} did not answer ({error}). "
                "Check the server, then repeat the command to go on."
            ) from None
        self._reached = True
        if reply.status_code in (401, 403):
            raise DistillError(f"{self.url} wants a valid key. Put it in ${KEY}.")
        if reply.has_redirect_location:
            location = reply.headers["Location"]
            raise Refused(
                f"{self.url}{route} redirects to {location[:300]}, and neither prompts nor keys "
                "follow a redirect. If that is the teacher, give its address as --teacher-url."
            )
        text = reply.content[:300].decode(errors="replace")
        said = f"{self.url}{route} answered {reply.status_code}: {text}"
        if reply.status_code in _BUSY:
            raise DistillError(f"{said}. Check the server, then repeat the command to go on.")
        if reply.status_code != 200:
            raise Refused(f"{said}. Check the address, and the server's limits.")
        try:
            return reply.json()
        except ValueError:
            raise Refused(f"{said}. Give the address of an OpenAI-compatible server.") from None

    def _request(self, url: str, body: dict[str, Any] | None) -> httpx.Response:
        """A server that has never answered is not waited for: its address is probably wrong."""
        retries = lost = 0
        while True:
            wait = _FIRST_WAIT * (2**retries + random.random())
            timeout = _TIMEOUT if self._reached else _FIRST_TIMEOUT
            try:
                reply = self._http.request(
                    "POST" if body else "GET", url, json=body, timeout=timeout
                )
                if reply.status_code not in _BUSY or retries == _RETRIES:
                    return reply
                if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                    wait = int(asked)
            except httpx.TransportError as error:
                lost += not isinstance(error, _UNREACHED)
                if lost > _LOST_REPLIES or retries >= (_RETRIES if self._reached else 1):
                    raise
            time.sleep(min(wait, _LONGEST_WAIT))
            retries += 1


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _session_for(host: str) -> httpx.Client:
    """It trusts the system's certificates. A proxy can't reach this machine's own addresses."""
    limits = httpx.Limits(max_connections=MOST_REQUESTS)
    try:
        return httpx.Client(
            verify=ssl.create_default_context(), limits=limits, trust_env=not _is_loopback(host)
        )
    except (ValueError, ImportError, httpx.InvalidURL):  # The error might quote a password.
        raise DistillError(
            "the proxy settings can't be used. Give an HTTP proxy's address in $HTTPS_PROXY, "
            "$HTTP_PROXY or $ALL_PROXY, and only hosts in $NO_PROXY, or unset them."
        ) from None
