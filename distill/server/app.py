"""Defines the routes."""

import json
import socket
import time
from collections.abc import AsyncIterator
from types import FrameType
from typing import Any

import fastapi
import uvicorn
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from distill.llamacpp import Interrupted
from distill.server.guard import Guard, error_body, refusal
from distill.server.requests import Chat, Completion, Request
from distill.server.worker import Part, Worker
from distill.util.errors import DistillError

_LEAST_BODY = 1 << 20  # bytes
_BODY_PER_TOKEN = 64  # bytes
_MOST_WAITING = 256
_GRACE = 10  # seconds for open connections to close
_STOPPING = 503, "the server is stopping. Try again later."  # or the client left


def run(worker: Worker, api_key: str | None, listener: socket.socket) -> None:
    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            worker.interrupt()  # uvicorn would wait for every answer
            super().handle_exit(sig, frame)

    app = _make_app(worker, api_key)
    Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE)).run(
        [listener]
    )


def _make_app(worker: Worker, api_key: str | None) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="draftsmith", docs_url=None, redoc_url=None)
    most_bytes = max(_LEAST_BODY, _BODY_PER_TOKEN * worker.context)
    app.add_middleware(Guard, api_key=api_key, most_bytes=most_bytes)
    model = {"id": worker.name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": worker.waiting}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.post("/v1/completions")
    async def complete(request: Completion, connection: fastapi.Request) -> Response:
        return await _respond(worker, request, connection)

    @app.post("/v1/chat/completions")
    async def chat(request: Chat, connection: fastapi.Request) -> Response:
        return await _respond(worker, request, connection)

    @app.exception_handler(HTTPException)
    async def refused(_: fastapi.Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: fastapi.Request, error: RequestValidationError) -> Response:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        return refusal(400, "; ".join(faults))

    return app


async def _respond(worker: Worker, request: Request, connection: fastapi.Request) -> Response:
    async def hang_up() -> None:
        while (await connection.receive())["type"] != "http.disconnect":
            pass

    if worker.waiting >= _MOST_WAITING:
        return refusal(429, f"{_MOST_WAITING} requests are waiting. Try again later.")
    parts = worker.answer(request, hang_up)
    try:
        first = await anext(parts)  # before the status is sent
    except Interrupted:
        return refusal(*_STOPPING)
    except (ValueError, TypeError, DistillError) as error:
        return refusal(400, str(error))
    if request.stream:
        return StreamingResponse(_events(first, parts), media_type="text/event-stream")
    return JSONResponse(first)


async def _events(first: Part, rest: AsyncIterator[Part]) -> AsyncIterator[str]:
    yield _event(first)
    try:
        async for part in rest:
            yield _event(part)
    except Interrupted:
        yield _event(error_body(*_STOPPING))
    except DistillError as error:
        yield _event(error_body(500, str(error)))
    yield "data: [DONE]\n\n"


def _event(part: Part) -> str:
    return f"data: {json.dumps(part)}\n\n"
