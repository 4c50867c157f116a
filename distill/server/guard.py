"""Refuses a wrong key, a foreign page or a body that is too large. None needs the model."""

import hmac
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distill.util.progress import printable

# Nobody can register a name under these, so no page can have one point here.
_LOCAL_NAMES = (".localhost", ".docker.internal", ".containers.internal")


def error_body(status: int, message: str) -> dict[str, Any]:
    """Puts an error in OpenAI's form."""
    kind = "authentication" if status == 401 else "invalid_request" if status < 500 else "server"
    return {"error": {"message": printable(message), "type": f"{kind}_error", "code": status}}


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse(error_body(status, message), status)


@dataclass(frozen=True)
class Access:
    """Says who may call the server."""

    keys: Sequence[str]
    origins: Sequence[str]  # of pages
    public: bool  # Without a key, it answers to any host name.

    def client(self, headers: Headers) -> int:
        """Gives the number of a request's key, or raises."""
        if not self.keys:
            self._require_no_foreign_page(headers)
            return 0
        given = headers.get("authorization", "").encode("latin-1")
        matches = [hmac.compare_digest(given, f"Bearer {key}".encode()) for key in self.keys]
        if not any(matches):
            raise HTTPException(401, "the API key is wrong. Send it as: Authorization: Bearer KEY")
        return matches.index(True)

    def _require_no_foreign_page(self, headers: Headers) -> None:
        """A page can make a browser call this machine, and can point its own name at it."""
        host = headers.get("host", "localhost")
        named = {origin.partition("://")[2] for origin in self.origins}
        if not (self.public or _is_local(host) or host in named):
            raise HTTPException(
                403, "the Host is a name, not an address. Give the server an --api-key."
            )
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self.origins}:
            raise HTTPException(403, "this page may not call the server. Add it to --cors-origins.")


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return f".{name}".endswith(_LOCAL_NAMES) or bool(ipaddress.ip_address(name))
    return False


@dataclass
class Guard:
    app: ASGIApp
    access: Access
    most_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not (scope["path"] == "/health" and self.access.keys):
            try:
                scope.setdefault("state", {})["client"] = self.access.client(Headers(scope=scope))
            except HTTPException as error:
                return await refusal(error.status_code, error.detail)(scope, receive, send)
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.most_bytes:
                raise HTTPException(413, f"the body is over {self.most_bytes} bytes. Send less.")
            return message

        await self.app(scope, bounded, send)
