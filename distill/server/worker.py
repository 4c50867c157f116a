"""One thread uses the model, and requests wait for it in order."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from distill.dropin.llama import Llama
from distill.llamacpp import Interrupted
from distill.server.recorder import Recorder
from distill.server.requests import Chat, Request

Part = dict[str, Any]  # a whole reply, or a chunk of a streamed one


class Worker:
    def __init__(
        self, llama: Llama, name: str, seed: int | None, recorder: Recorder | None
    ) -> None:
        self.name = name
        self.context = llama.n_ctx()
        self.waiting = 0
        self._llama = llama
        self._draft_max = llama.draft_max
        self._recorder = recorder
        self._closing = False
        self._seed = -1 if seed is None else seed
        self._thread = ThreadPoolExecutor(1, "decoder")

    async def answer(
        self, request: Request, hang_up: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Part]:
        """Raises `Interrupted` once `hang_up` has returned, which also stops the work."""
        loop = asyncio.get_running_loop()
        gone = threading.Event()
        parts: asyncio.Queue[Part | None] = asyncio.Queue()

        def work() -> None:
            self._llama._stop_when(lambda: gone.is_set() or self._closing)
            if gone.is_set():
                raise Interrupted
            for part in self._parts(request):
                loop.call_soon_threadsafe(parts.put_nowait, part)

        def finished(job: asyncio.Future[None]) -> None:
            self.waiting -= 1
            watch.cancel()
            parts.put_nowait(None)
            if not job.cancelled():
                job.exception()  # nobody may be left to see it

        self.waiting += 1
        watch = asyncio.ensure_future(hang_up())
        watch.add_done_callback(lambda _: gone.set())
        job = loop.run_in_executor(self._thread, work)
        job.add_done_callback(finished)
        while part := await parts.get():
            yield part
        job.result()

    def interrupt(self) -> None:
        """Ends every request, now and to come."""
        self._closing = True

    def close(self) -> None:
        self.interrupt()
        self._thread.shutdown(cancel_futures=True)

    def _parts(self, request: Request) -> Iterator[Part]:
        llama = self._llama
        asked = request.draft_max
        llama.draft_max = self._draft_max if asked is None else None if asked == "auto" else asked
        create: Any = llama.create_chat_completion if isinstance(request, Chat) else llama
        seed = self._seed if request.seed is None else request.seed
        arguments = request.arguments(llama.n_vocab())
        if self._recorder:
            turns = arguments.get("messages", ())
            messages = [{"role": turn["role"], "content": turn["content"]} for turn in turns]
            llama._watch = partial(self._recorder.watch, messages)
        made = create(model=self.name, seed=seed % 2**32, **arguments)
        for part in made if request.stream else [made]:
            if not part["choices"][0]["finish_reason"]:
                yield part
                continue
            part["timings"] = timings = llama.speculation.timings()
            yield part if request.stream else part | _usage(timings)
            if request.stream and request.stream_options.include_usage:
                yield part | _usage(timings) | {"choices": []}


def _usage(timings: dict[str, float]) -> Part:
    prompt = timings["cache_n"] + timings["prompt_n"]
    answer = timings["predicted_n"]
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return {"usage": counts}
