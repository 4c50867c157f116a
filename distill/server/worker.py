"""One thread uses the model, and requests wait for it in order."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from distill.dropin.llama import Llama
from distill.llamacpp import Interrupted
from distill.server.answering import Part


class Worker:
    def __init__(self, llama: Llama) -> None:
        self.waiting = 0
        self._llama = llama
        self._closing = False
        self._thread = ThreadPoolExecutor(1, "decoder")

    async def answer(
        self, answer: Callable[[], Iterator[Part]], hang_up: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Part]:
        """Raises `Interrupted` once `hang_up` has returned, which also stops the work."""
        loop = asyncio.get_running_loop()
        gone = threading.Event()
        parts: asyncio.Queue[Part | None] = asyncio.Queue()

        def work() -> None:
            self._llama._stop_when(lambda: gone.is_set() or self._closing)
            if gone.is_set():
                raise Interrupted
            for part in answer():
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
