"""One thread runs the engine. The server's own thread hands it jobs, and gets their events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from distill.decode.speculation import Speculation
from distill.engine.engine import Engine
from distill.engine.events import Echo, End, Event, Token
from distill.engine.sequence import Sequence
from distill.server.answering import Job
from distill.server.metrics import exposition
from distill.server.recorder import Recorder
from distill.util.errors import DistillError

Numbered = tuple[int, Event]  # with the index of its choice

_LONGEST_WAIT = 0.5  # seconds. A signal that another thread receives does not end a wait.


class Stopping(DistillError):
    def __init__(self) -> None:
        super().__init__("the server is stopping. Try again later.")


class _Running:
    """Carries a job's events from one thread to the other."""

    def __init__(self, job: Job, streams: bool) -> None:
        self.job = job
        self.requests = enumerate(job.requests)
        self.sequences: dict[Sequence, int] = {}  # Each has the index of its choice.
        self.unsent: list[Numbered] = []
        self.queue: asyncio.Queue[list[Numbered] | Exception | None] = asyncio.Queue()
        self.streams = streams
        self._soon = asyncio.get_running_loop().call_soon_threadsafe

    def send(self) -> None:
        """The other thread takes time from the model, so it gets a whole step's events at once."""
        if self.unsent:
            self._soon(self.queue.put_nowait, self.unsent)
            self.unsent = []

    def end(self, error: Exception | None = None) -> None:
        self.send()
        self._soon(self.queue.put_nowait, error)


class Worker:
    def __init__(self, engine: Engine, recorder: Recorder | None) -> None:
        self.waiting = 0  # jobs, with those that are running
        self.totals = Speculation(), 0  # of the answers that have ended, and how many began
        self._engine = engine
        self._recorder = recorder
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._jobs: dict[Sequence, _Running] = {}
        self._is_stopping = False

    async def events(self, job: Job, *, streams: bool) -> AsyncGenerator[list[Numbered], None]:
        """Closing it stops the work."""
        running = _Running(job, streams)
        self._inbox.put(partial(self._start, running))
        try:
            with self.counted():
                while events := await running.queue.get():
                    if isinstance(events, Exception):
                        raise events
                    yield events
        finally:
            self._inbox.put(partial(self._end, running))

    @contextmanager
    def counted(self) -> Iterator[None]:
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1

    def run(self, until: Callable[[], bool]) -> None:
        """Runs the engine on this thread. It asks `until` after each step, and when it is woken."""
        while not until():
            if self._engine.is_idle or not self._inbox.empty():
                with suppress(Empty):
                    self._inbox.get(timeout=_LONGEST_WAIT)()
                continue
            # The other thread would hold up a GPU's next pass, so it is woken during that pass.
            overlaps = self._engine.context.model.gpu_layers
            for sequence, event in self._engine.step(self._send if overlaps else None):
                self._pass_on(sequence, event)
            if not (overlaps and self._engine.verifies_next):
                self._send()

    def _send(self) -> None:
        for running in self._jobs.values():
            if running.streams:
                running.send()

    def require_ready(self) -> None:
        if self._is_stopping:
            raise Stopping
        self._engine.context.model.watch.require_unchanged()

    def metrics(self) -> str:
        return exposition(*self.totals, *self._engine.load)

    def wake(self) -> None:
        """Any thread may call this, and so may a signal's handler."""
        self._inbox.put(lambda: None)

    def refuse_all(self) -> None:
        """Ends every job, now and to come."""
        self._is_stopping = True
        for running in set(self._jobs.values()):
            self._end(running, Stopping())

    def _start(self, running: _Running) -> None:
        """A job has no more choices under way than there are slots, so others get their turn."""
        try:
            if self._is_stopping:
                raise Stopping
            while len(running.sequences) < self._engine.context.layout.slots:
                if not (numbered := next(running.requests, None)):
                    break
                running.sequences[sequence := self._engine.submit(numbered[1])] = numbered[0]
                self._jobs[sequence] = running
        except Exception as error:
            self._end(running, error)
        if not running.sequences:
            running.end()

    def _pass_on(self, sequence: Sequence, event: Event) -> None:
        if isinstance(event, Token) or not (running := self._jobs.get(sequence)):
            return
        if isinstance(event, End) and event.error:
            return self._end(running, event.error)
        kept = event._replace(logits=None) if isinstance(event, Echo) else event
        running.unsent.append((running.sequences[sequence], kept))
        if running.streams and not sequence.counts.tokens:  # Others' passes may come in this step.
            running.send()
        if isinstance(event, End):
            self._drop(running, sequence)
            self._start(running)

    def _end(self, running: _Running, error: Exception | None = None) -> None:
        for sequence in list(running.sequences):
            self._engine.cancel(sequence)
            self._drop(running, sequence)
        if error:
            running.end(error)

    def _drop(self, running: _Running, sequence: Sequence) -> None:
        del running.sequences[sequence], self._jobs[sequence]
        counts, answers = self.totals
        self.totals = counts + sequence.counts, answers + bool(sequence.answer)
        if self._recorder and sequence.scores:
            self._recorder.keep(*running.job.said, sequence.request.prompt, sequence.scores)
