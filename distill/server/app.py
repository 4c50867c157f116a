"""Defines the routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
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
from distill.server.log import Log
from distill.server.replies import Json
from distill.server.requests import Chat, Completion, Detokenize, Tokenize, describe, require_known
from distill.server.responses import Responses
from distill.server.worker import Stopping, Worker
from distill.util.errors import BadValue, DistillError, FileChanged

GRACE = 10  # seconds for open connections to close

_LEAST_BODY = 1 << 20  # bytes
_BODY_PER_TOKEN = 64  # bytes
_MOST_WAITING = 256
_PATIENCE = 10  # seconds that a stream holds its status back, in case it starts with a fault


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
        prepare: Callable[[Any, int], Job],
        asked: Completion | Chat | Responses,
        http: fastapi.Request,
    ) -> Response:
        if worker.waiting >= _MOST_WAITING:
            return refusal(429, f"{_MOST_WAITING} requests are waiting. Try again later.")

        async def parts() -> AsyncGenerator[list[Json], None]:
            job = await asyncio.wrap_future(preparer.submit(prepare, asked, http.state.client))
            http.state.usage = job.reply.usage
            async with aclosing(worker.events(job, streams=asked.stream)) as steps:
                async for events in steps:
                    chunks = [chunk for event in events for chunk in job.reply.chunks(*event)]
                    if asked.stream and chunks:
                        yield chunks
            yield list(job.reply.last_chunks()) if asked.stream else [job.reply.whole()]

        return await _response(parts(), asked, http)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        model.watch.require_unchanged()
        return {"status": "ok", "requests": worker.waiting}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [listed]}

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
    def tokenize(request: Tokenize) -> dict[str, Any]:
        flags = {"added": request.add_special, "special": request.parse_special}
        tokens = model.tokenize(request.content, **flags)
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


async def _response(
    parts: AsyncGenerator[list[Json], None],
    asked: Completion | Chat | Responses,
    http: fastapi.Request,
) -> Response:
    """A client that hangs up stops the work, whether or not its reply has begun."""

    async def hang_up() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    async def stream() -> AsyncGenerator[bytes | ServerSentEvent, None]:
        try:
            yield _encoded(await first)
            async for part in parts:
                yield _encoded(part)
        except Exception as error:
            yield _encoded([_explained(error, http)])
        if not isinstance(asked, Responses):  # That protocol ends in an event of its own.
            yield ServerSentEvent("[DONE]", sep="\n")

    async def close() -> None:
        first.cancel()
        await asyncio.wait([first])
        await parts.aclose()

    first = asyncio.ensure_future(anext(parts))
    gone = asyncio.ensure_future(hang_up())
    patience = _PATIENCE if asked.stream else None
    await asyncio.wait([first, gone], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    if not gone.cancel():
        await close()
        return Response(status_code=499)  # nginx's code for a client that left
    if first.done() and (error := first.exception()):
        body = _explained(error, http)
        return JSONResponse(body, body["error"]["code"])
    if not asked.stream:
        return JSONResponse(first.result()[0], background=BackgroundTask(close))
    return EventSourceResponse(
        stream(), sep="\n", background=BackgroundTask(close), shutdown_grace_period=GRACE / 2
    )


def _explained(error: BaseException, http: fastapi.Request) -> Json:
    """Only a fault in the request is the client's."""
    if isinstance(error, Stopping | FileChanged):
        return error_body(503, str(error))
    if isinstance(error, BadValue):
        fields = error.fields if isinstance(error, ContextFull) else {}
        return {"error": error_body(400, str(error))["error"] | fields}
    http.state.fault = type(error).__name__  # Its message may quote the request.
    return error_body(500, str(error) if isinstance(error, DistillError) else repr(error))


def _encoded(chunks: list[Json]) -> bytes:
    events = (ServerSentEvent(json.dumps(c), event=c.get("type"), sep="\n") for c in chunks)
    return b"".join(event.encode() for event in events)


def _shown(piece: bytes) -> str | list[int]:
    with suppress(UnicodeError):
        return piece.decode()
    return list(piece)
