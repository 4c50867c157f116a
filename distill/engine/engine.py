"""The engine takes requests, and decodes several at once with one pass of the target in a step."""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache

from distill.decode.cost import LARGEST_BATCH
from distill.decode.drafters.lookup import History
from distill.engine.drafting import Drafting
from distill.engine.events import End, Event
from distill.engine.prefixes import Prefixes
from distill.engine.request import Request
from distill.engine.scheduler import Scheduler
from distill.engine.sequence import Clock, Sequence
from distill.llamacpp import Slot
from distill.llamacpp.contexts.layout import BATCH
from distill.llamacpp.contexts.passes import together
from distill.util.errors import BadValue
from distill.util.interrupts import held_back

Events = Iterator[tuple[Sequence, Event]]

_MOST_HISTORIES = 64


class Engine:
    """Only one thread may use it. Each step reads up to `part` tokens of each new prompt.

    Texts that lose their slot are kept in `cached_bytes` of memory. N-grams are also looked for in
    the last `history` tokens of each scope's earlier answers.
    """

    def __init__(
        self,
        slots: list[Slot],
        drafting: Drafting,
        *,
        part: int = BATCH,
        cached_bytes: int = 0,
        history: int = 0,
    ) -> None:
        self.context = slots[0].context
        self.drafting = drafting
        self.prefixes = Prefixes(slots, cached_bytes, drafting.forget)
        self._scheduler: Scheduler[Sequence] = Scheduler(len(slots), self.context.cells)
        self._part = part
        self._clock = Clock()
        self._history_of: Callable[[Hashable], History] | None = None
        if history:
            self._history_of = lru_cache(_MOST_HISTORIES)(lambda scope: History(history))

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.waiting)

    @property
    def load(self) -> tuple[int, int]:
        """Counts the sequences that run, and those that wait."""
        return len(self._scheduler.running), len(self._scheduler.waiting)

    @property
    def verifies_next(self) -> bool:
        """Says whether the next step has no prompt to read first."""
        return not (self._scheduler.waiting or any(s.unread for s in self._scheduler.running))

    def submit(self, request: Request) -> Sequence:
        if not 0 < (length := len(request.prompt)) <= self.context.size:
            raise BadValue(f"the prompt has {length} tokens. Give 1 to {self.context.size}.")
        self._scheduler.waiting.append(sequence := Sequence(request, self._clock))
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """It gives no more events. This may be called in the middle of a step, or after its end."""
        if self._scheduler.remove(sequence):
            self._release(sequence)
            if history := self._history(sequence):
                history.add(sequence.answer)
        sequence.is_over = True

    def step(self, meanwhile: Callable[[], None] | None = None) -> Events:
        """Each token is chosen only when it is asked for, so the caller can stop anywhere.

        On a GPU, `meanwhile` is called while the target verifies.
        """
        for sequence, event in self._step(meanwhile):
            if isinstance(event, End):
                self.cancel(sequence)
            began = self._clock()
            yield sequence, event
            self._clock.lost += self._clock() - began

    def events_of(self, sequence: Sequence) -> Iterator[Event]:
        """Steps until this sequence ends, for a caller that has no other. Its fault is raised."""
        while not sequence.is_over:
            for _, event in self.step():
                if isinstance(event, End) and event.error:
                    raise event.error
                yield event

    def _step(self, meanwhile: Callable[[], None] | None) -> Events:
        self._seat()
        controller = self.drafting.controller
        running = self._scheduler.running
        if running:
            is_wide = self.context.ranking.rows > 1  # Without a draft, it ranks only one row.
            needs = [s.best_tokens * (is_wide or not s.request.prediction) for s in running]
            self.context.ranking.keep(min(needs) and max(needs))
        for sequence in sorted((s for s in running if s.unread), key=lambda s: s.unread):
            controller.expect(len(running))
            controller.cool()
            yield from ((sequence, event) for event in sequence.read(self._part))
        if writers := [sequence for sequence in running if not sequence.unread]:
            controller.expect(len(writers))
            yield from self._speculate(writers, meanwhile)

    def _speculate(self, sequences: list[Sequence], meanwhile: Callable[[], None] | None) -> Events:
        """Each proposes, the rows are shared out, the target runs once, and each accepts."""
        controller = self.drafting.controller
        rows = min(1 + self._spare // len(sequences), self.context.capacity // len(sequences))
        if (ranking := self.context.ranking).count:
            rows = min(rows, ranking.rows)
        began = self._clock()
        try:
            with held_back():
                proposals = together([sequence.propose(rows) for sequence in sequences])
                step = controller.share_out(proposals)
                proposed = self._clock()
                width = min(step.width, rows)
                trees = zip(sequences, step.nodes, strict=True)
                outputs = self.context.run([s.tree(nodes, width) for s, nodes in trees], meanwhile)
        except Exception as error:
            yield from ((sequence, sequence.fail(error)) for sequence in sequences)
            return
        verifying = self._clock() - proposed
        before = [sequence.length for sequence in sequences]
        for sequence, nodes, output in zip(sequences, step.nodes, outputs, strict=True):
            yield from ((sequence, event) for event in sequence.accept(nodes[0], output))
        accepted = self._clock()
        self.context.settle()  # Taking back what was rejected is part of what that pass cost.
        controller.verified(step, verifying + self._clock() - accepted)
        gains = [s.length - length for s, length in zip(sequences, before, strict=True)]
        controller.stepped(step, gains, self._clock() - began)

    def _seat(self) -> None:
        """Suspends sequences that no longer fit, and starts or resumes those that now do."""
        scheduler = self._scheduler
        for sequence in scheduler.give_way():
            self._release(sequence)
        while admitted := scheduler.admit(self._would_repeat):
            request = admitted.request
            slot = self.prefixes.take(admitted.tokens, request, admitted.reusable, scheduler.spare)
            admitted.start(slot, self.drafting.proposer(slot, request, self._history(admitted)))
            if len(scheduler.running) == 1 and not scheduler.waiting:
                self.prefixes.clear_idle()
        self.prefixes.make_room(scheduler.spare - LARGEST_BATCH * len(scheduler.running))

    @property
    def _spare(self) -> int:
        return max(self._scheduler.spare - self.prefixes.idle_cells, 0)

    def _would_repeat(self, sequence: Sequence) -> bool:
        """Says whether another is reading its very prompt, which it can then copy."""
        own = sequence.request
        readers = (other.request for other in self._scheduler.running if other.unread)
        return any(other.scope == own.scope and other.prompt == own.prompt for other in readers)

    def _release(self, sequence: Sequence) -> None:
        if slot := sequence.slot:
            sequence.slot = None
            self.prefixes.give_back(slot)

    def _history(self, sequence: Sequence) -> History | None:
        request = sequence.request
        return self._history_of(request.scope) if self._history_of and request.keeps else None
