"""Defines the routes."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from distill.server.answering import Answering, ContextFull, Job
from distill.server.guard import Access, Guard, error_body, refusal
from distill.server.infill import Infill
from distill.server.log import Log
from distill.server.metrics import CONTENT_TYPE
from distill.server.replies import Json, Reply
from distill.server.requests import (
    Chat,
    Completion,
    Detokenize,
    Settings,
    Tokenize,
    describe,
    require_known,
)
from distill.server.responses import Responses
from distill.server.worker import Numbered, Stopping, Worker
from distill.util.errors import BadValue, DistillError, FileChanged

Steps = AsyncGenerator[list[Numbered], None]

GRACE = 10  # seconds for open connections to close

_LEAST_BODY = 1 << 20  # bytes
_BODY_PER_TOKEN = 64  # bytes
_MOST_WAITING = 256
_HEARTBEAT = 5  # seconds


def make_app(answering: Answering, worker: Worker, access: Access) -> fastapi.FastAPI:
    app = _routes(answering, worker)
    most_bytes = max(_LEAST_BODY, _BODY_PER_TOKEN * answering.context)
    app.add_middleware(Guard, access=access, most_bytes=most_bytes)
    if origins := access.origins:  # A preflight has no key, so this comes before the guard.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(Log)
    return app


def _routes(answering: Answering, worker: Worker) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="draftsmith", docs_url=None, redoc_url=None)
    model = answering.model
    listed = {
        "id": answering.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "user",
    }

    preparer = ThreadPoolExecutor(1, "preparer")  # A template serves one thread at a time.

    async def reply(
        prepare: Callable[[Any, int], Job], asked: Settings | Responses, http: fastapi.Request
    ) -> Response:
        if worker.waiting >= _MOST_WAITING:
            return refusal(429, f"{_MOST_WAITING} requests are unfinished. Try again later.")
        try:
            with worker.counted():
                worker.require_ready()
                job = await asyncio.wrap_future(preparer.submit(prepare, asked, http.state.client))
        except Exception as error:
            return _refused(error, http)
        http.state.usage = job.reply.usage
        steps = worker.events(job, streams=asked.stream)
        return (
            _stream(job.reply, steps, http)
            if asked.stream
            else await _whole(job.reply, steps, http)
        )

    @app.get("/health")
    async def health() -> dict[str, Any]:
        model.watch.require_unchanged()
        return {"status": "ok", "requests": worker.waiting}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [listed]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name == answering.name:
            return JSONResponse(listed)
        return refusal(404, f"the only model here is {answering.name}. Ask for that.")

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics(), media_type=CONTENT_TYPE)

    @app.post("/infill")
    async def infill(request: Infill, connection: fastapi.Request) -> Response:
        return await reply(answering.infill, request, connection)

    @app.post("/v1/completions")
    async def complete(request: Completion, connection: fastapi.Request) -> Response:
        return await reply(answering.complete, request, connection)

    @app.post("/v1/chat/completions")
    async def chat(request: Chat, connection: fastapi.Request) -> Response:
        return await reply(answering.chat, request, connection)

    @app.post("/v1/responses")
    async def responses(request: Responses, connection: fastapi.Request) -> Response:
        return await reply(answering.respond, request, connection)

    @app.post("/tokenize")
    def tokenize(request: Tokenize) -> Response:
        flags = {"added": request.add_special, "special": request.parse_special}
        tokens = model.tokenize(request.content, **flags)
        if not request.with_pieces:
            return JSONResponse({"tokens": tokens})
        known = {token: {"id": token, "piece": _shown(model.piece(token))} for token in set(tokens)}
        return JSONResponse({"tokens": [known[token] for token in tokens]})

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


async def _whole(reply: Reply, steps: Steps, http: fastapi.Request) -> Response:
    """A client that hangs up stops the work."""

    async def answer() -> Json:
        async with aclosing(steps):
            async for events in steps:
                for event in events:
                    deque(reply.chunks(*event), 0)
        return reply.whole()

    async def hang_up() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    answering, gone = asyncio.ensure_future(answer()), asyncio.ensure_future(hang_up())
    await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
    if not gone.cancel():
        answering.cancel()
        await asyncio.wait([answering])
        return Response(status_code=499)  # nginx's code for a client that left
    error = answering.exception()
    return _refused(error, http) if error else JSONResponse(answering.result())


def _stream(reply: Reply, steps: Steps, http: fastapi.Request) -> Response:
    """Its headers go at once, and heartbeats follow, so that a slow start is not a dead one."""

    async def stream() -> AsyncGenerator[bytes | ServerSentEvent, None]:
        try:
            yield _encoded(reply.first_chunks())
            async for events in steps:
                if chunks := [chunk for event in events for chunk in reply.chunks(*event)]:
                    yield _encoded(chunks)
            yield _encoded(reply.last_chunks())
        except Exception as error:
            yield _encoded(reply.failure(_explained(error, http)))
        if reply.ends_in_done:
            yield ServerSentEvent("[DONE]", sep="\n")

    def heartbeat() -> ServerSentEvent:
        chunk = reply.heartbeat()
        return _event(chunk) if chunk else ServerSentEvent(comment="working", sep="\n")

    async def close() -> None:
        await steps.aclose()

    return EventSourceResponse(
        stream(),
        sep="\n",
        ping=_HEARTBEAT,
        ping_message_factory=heartbeat,
        background=BackgroundTask(close),
        shutdown_grace_period=GRACE / 2,
    )


def _refused(error: BaseException, http: fastapi.Request) -> Response:
    body = _explained(error, http)
    return JSONResponse(body, body["error"]["code"])


def _explained(error: BaseException, http: fastapi.Request) -> Json:
    """Only a fault in the request is the client's."""
    if isinstance(error, Stopping | FileChanged):
        return error_body(503, str(error))
    if isinstance(error, BadValue):
        fields = error.fields if isinstance(error, ContextFull) else {}
        return {"error": error_body(400, str(error))["error"] | fields}
    http.state.fault = type(error).__name__  # Its message may quote the request.
    return error_body(500, str(error) if isinstance(error, DistillError) else repr(error))


def _encoded(chunks: Iterable[Json]) -> bytes:
    return b"".join(_event(chunk).encode() for chunk in chunks)


def _event(chunk: Json) -> ServerSentEvent:
    return ServerSentEvent(json.dumps(chunk), event=chunk.get("type"), sep="\n")


def _shown(piece: bytes) -> str | list[int]:
    with suppress(UnicodeError):
        return piece.decode()
    return list(piece)
