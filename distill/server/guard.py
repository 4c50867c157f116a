"""Refuses a wrong key or a body that is too large, neither of which needs the model."""

import hmac
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distill.util.progress import printable


def error_body(status: int, message: str) -> dict[str, Any]:
    """Puts an error in OpenAI's form."""
    kind = "authentication" if status == 401 else "invalid_request" if status < 500 else "server"
    return {"error": {"message": printable(message), "type": f"{kind}_error", "code": status}}


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse(error_body(status, message), status)


@dataclass
class Guard:
    app: ASGIApp
    api_key: str | None
    most_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health" and not self._admits(scope):
            denied = refusal(401, "the API key is wrong. Send it as: Authorization: Bearer KEY")
            return await denied(scope, receive, send)
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.most_bytes:
                raise HTTPException(413, f"the body is over {self.most_bytes} bytes. Send less.")
            return message

        await self.app(scope, bounded, send)

    def _admits(self, scope: Scope) -> bool:
        given = Headers(scope=scope).get("authorization", "").encode("latin-1")
        return not self.api_key or hmac.compare_digest(given, f"Bearer {self.api_key}".encode())
