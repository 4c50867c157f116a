"""Writes one line for each request, with none of its text."""

import time
from dataclasses import dataclass
from datetime import datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distill.util.progress import note


@dataclass
class Log:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        began = time.monotonic()
        status = 500
        state = scope.setdefault("state", {})

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            # An unknown path is the client's text.
            route = getattr(scope.get("route"), "path", "-")
            line = f"{datetime.now():%Y-%m-%d %H:%M:%S} {scope['method']} {route} {status}"
            line += f" in {time.monotonic() - began:.2f}s"
            if (usage := state.get("usage")) and usage.timings:
                speed = usage.timings["predicted_per_second"]
                line += f": {usage.prompt} tokens read, {usage.cached} of them cached"
                line += f", {usage.written} written at {speed:.1f} a second"
            note(line + (f", failed with {state['fault']}" if "fault" in state else ""))
