"""Defines the routes."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import fastapi
import uvicorn
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from distill.llamacpp import Interrupted
from distill.server.answering import Answering, ContextFull, Part, Usage
from distill.server.guard import Access, Guard, error_body, refusal
from distill.server.log import Log
from distill.server.requests import Chat, Completion, Detokenize, Tokenize, describe, require_known
from distill.server.responses import Responses, respond
from distill.server.worker import Worker
from distill.util.errors import BadValue, DistillError, FileChanged

_LEAST_BODY = 1 << 20  # bytes
_BODY_PER_TOKEN = 64  # bytes
_MOST_WAITING = 256
_GRACE = 10  # seconds for open connections to close

Answer = Callable[[Any, Usage], Iterator[Part]]


def run(
    answering: Answering,
    worker: Worker,
    access: Access,
    listener: socket.socket,
    finish: Callable[[], None],
) -> None:
    """Calls `finish` after the last request, since SIGTERM then ends the process on the spot."""

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            worker.interrupt()  # uvicorn would wait for every answer
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            await asyncio.to_thread(finish)

    app = _make_app(answering, worker)
    most_bytes = max(_LEAST_BODY, _BODY_PER_TOKEN * answering.llama.n_ctx())
    app.add_middleware(Guard, access=access, most_bytes=most_bytes)
    if (
        origins := access.origins
    ):  # A browser sends no key with its preflight, so this comes before the guard.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(Log)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE)
    Server(config).run([listener])


def _make_app(answering: Answering, worker: Worker) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="draftsmith", docs_url=None, redoc_url=None)
    model = answering.model
    listed = {
        "id": answering.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "user",
    }

    @app.get("/health")
    async def health() -> dict[str, Any]:
        model.watch.require_unchanged()
        return {"status": "ok", "requests": worker.waiting}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [listed]}

    @app.post("/v1/completions")
    async def complete(request: Completion, connection: fastapi.Request) -> Response:
        return await _reply(worker, answering.complete, request, connection)

    @app.post("/v1/chat/completions")
    async def chat(request: Chat, connection: fastapi.Request) -> Response:
        return await _reply(worker, answering.chat, request, connection)

    @app.post("/v1/responses")
    async def responses(request: Responses, connection: fastapi.Request) -> Response:
        return await _reply(worker, partial(respond, answering), request, connection)

    @app.post("/tokenize")
    def tokenize(request: Tokenize) -> dict[str, Any]:
        flags = request.add_special, request.parse_special
        tokens = answering.llama.tokenize(request.content.encode(), *flags)
        if not request.with_pieces:
            return {"tokens": tokens}
        return {"tokens": [{"id": token, "piece": _shown(model.piece(token))} for token in tokens]}

    @app.post("/detokenize")
    def detokenize(request: Detokenize) -> dict[str, Any]:
        require_known(request.tokens, model.vocab_size, "tokens")
        return {"content": model.text(request.tokens)}

    @app.exception_handler(HTTPException)
    async def refused(_: fastapi.Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: fastapi.Request, error: RequestValidationError) -> Response:
        return refusal(400, describe(error.errors()))

    @app.exception_handler(BadValue)
    async def bad(_: fastapi.Request, error: BadValue) -> Response:
        return refusal(400, str(error))

    @app.exception_handler(FileChanged)
    async def stale(_: fastapi.Request, error: FileChanged) -> Response:
        return refusal(503, str(error))

    return app


async def _reply(
    worker: Worker, answer: Answer, request: Completion | Chat | Responses, http: fastapi.Request
) -> Response:
    async def hang_up() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    if worker.waiting >= _MOST_WAITING:
        return refusal(429, f"{_MOST_WAITING} requests are waiting. Try again later.")
    usage = http.state.usage = Usage(http.state.client)
    parts = worker.answer(partial(answer, request, usage), hang_up)
    try:
        first = await anext(parts)  # before the status is sent
    except Exception as error:
        body = _explained(error, http)
        return JSONResponse(body, body["error"]["code"])
    if not request.stream:
        return JSONResponse(first)
    return StreamingResponse(_events(first, parts, http), media_type="text/event-stream")


async def _events(
    first: Part, rest: AsyncIterator[Part], http: fastapi.Request
) -> AsyncIterator[str]:
    yield _event(first)
    try:
        async for part in rest:
            yield _event(part)
    except Exception as error:
        yield _event(_explained(error, http))
    if "type" not in first:  # The Responses protocol ends in an event of its own.
        yield "data: [DONE]\n\n"


def _explained(error: Exception, http: fastapi.Request) -> Part:
    """Only a fault in the request is the client's."""
    if isinstance(error, Interrupted):  # or the client left
        return error_body(503, "the server is stopping. Try again later.")
    if isinstance(error, FileChanged):
        return error_body(503, str(error))
    if isinstance(error, BadValue):
        fields = error.fields if isinstance(error, ContextFull) else {}
        return {"error": error_body(400, str(error))["error"] | fields}
    http.state.fault = type(error).__name__  # Its message may quote the request.
    return error_body(500, str(error) if isinstance(error, DistillError) else repr(error))


def _event(part: Part) -> str:
    name = f"event: {part['type']}\n" if "type" in part else ""
    return f"{name}data: {json.dumps(part)}\n\n"


def _shown(piece: bytes) -> str | list[int]:
    with suppress(UnicodeError):
        return piece.decode()
    return list(piece)
