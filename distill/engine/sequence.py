"""A sequence is one answer in the making, with its tokens, its slot and its counts."""

from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Literal

import numpy as np

from distill.decode.proposers import Proposal, Proposer
from distill.decode.speculation import Speculation, count_step, count_token
from distill.decode.tree import Node, as_batch
from distill.engine.answer import Answer
from distill.engine.events import Echo, End, Event, Text, Token
from distill.engine.request import Request
from distill.engine.scoring import Scored, scored
from distill.llamacpp import Slot
from distill.llamacpp.contexts.checkpoints import TAIL
from distill.llamacpp.contexts.passes import Feed, Output, Passes, alone
from distill.llamacpp.contexts.slot import ROWS_OF_LOGITS


class Clock:
    """It stands still while the caller has an event, so the caller's time is not counted."""

    def __init__(self) -> None:
        self.lost = 0.0  # seconds

    def __call__(self) -> float:
        return perf_counter() - self.lost


class Sequence:
    def __init__(self, request: Request, clock: Clock) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.counts = Speculation()
        self.scores: list[Scored] = []  # of its answer, if the request asks for them
        self.slot: Slot | None = None  # It has none while it waits.
        self.is_over = False
        self.best_tokens = request.best_tokens
        self._clock = clock
        self._since = 0.0  # its start, or its last token
        self._proposer = Proposer()
        self._text = Answer(request.stops, request.cut)
        self._scores_sent = 0
        self._fault: Exception | None = None
        self._is_refused = False

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def answer(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def unread(self) -> int:
        """Counts the tokens to read before it can take part in a step."""
        if self._written:  # It was suspended. Its last token is the root of its next tree.
            return self.length - 1 - len(self._slot.tokens)
        return max(self.length - len(self._slot.tokens), 1)

    @property
    def reusable(self) -> int:
        """Says how many of its tokens may come from a cache. The last gives the first logits."""
        if self._written:
            return self.length - 1
        return 0 if self.request.echo else self.length - (self.request.logits is None)

    def start(self, slot: Slot, proposer: Proposer) -> None:
        self.slot = slot
        slot.watch = self.request.watch
        self._proposer = proposer
        if not self._written:
            self._since = self._clock()
            self.counts.reused_tokens = len(slot.tokens)
            self.counts.prompt_tokens = self.length - len(slot.tokens)
        proposer.begin(self.tokens, self._left)

    def read(self, most: int) -> Iterator[Event]:
        """Reads the next part of its prompt. The last part gives the first token."""
        if self.is_over:
            return
        try:
            output = yield from self._read(most)
        except Exception as error:
            yield self.fail(error)
            return
        if output and self.request.max_tokens:
            yield from self.accept(Node(self.tokens[-1], row=0), output)
        elif output:
            self.counts.prompt_seconds = self._clock() - self._since
            yield End("length", self.counts)

    def propose(self, rows: int) -> Passes[Proposal]:
        """Its own fault, such as a grammar's, must not end the others' step."""
        room = min(rows, self._slot.room) - 1
        context = self.tokens
        length = len(context)
        try:
            return (
                yield from self._proposer.propose(context, self._left, room, self.request.sampler)
            )
        except Exception as error:
            self._fault = error
            del context[length:]
            return Proposal.of_all([Node(context[-1])])

    def tree(self, nodes: list[Node], width: int) -> Feed:
        count_step(self.counts, nodes)
        return self._slot.tree(*as_batch(nodes, min(width, self._slot.room)))

    def accept(self, node: Node, output: Output) -> Iterator[Event]:
        """Walks down from the root for as long as the target chooses what was drafted."""
        sampler, candidates = self.request.sampler, output.candidates
        while not self.is_over and node.row is not None:
            if node.depth:
                self._slot.follow(node.row)
            row = output.logits[node.row]
            try:
                if self._fault:
                    raise self._fault
                if candidates is None:
                    node = node.reveal(sampler.choose(row, node.draw))
                else:
                    node = node.reveal(sampler.choose_among(candidates[node.row], row, node.draw))
            except Exception as error:
                yield self.fail(error)
                return
            yield from self._took(node, row)

    def extend(self, tokens: list[int]) -> None:
        """Call it between steps. The answer goes on after these, as if it had written them."""
        self.tokens += tokens

    def refuse(self) -> None:
        """Makes the token that was just given end the answer, as an end token does."""
        self._is_refused = True

    def fail(self, error: Exception) -> End:
        return End("error", self.counts, error=error)

    @property
    def _slot(self) -> Slot:
        assert self.slot
        return self.slot

    @property
    def _written(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def _left(self) -> int:
        return min(self.request.max_tokens - self._written, self._slot.size + 1 - self.length)

    def _read(self, most: int) -> Generator[Echo, None, Output | None]:
        """Returns the logits after the prompt, once it has read all of it."""
        request, slot = self.request, self._slot
        start = len(slot.tokens)
        end = self.length - bool(self._written)
        echoes = request.echo and not self._written
        most = ROWS_OF_LOGITS if echoes else most
        stop = end if end - start <= most + TAIL else start + most  # A tail is read in one piece.
        is_last = stop == end and not self._written
        if start < stop:
            part = self.tokens[start:stop]
            outputs = len(part) if echoes else int(is_last)
            output = alone(slot.read(part, outputs, more=stop < end))
        else:
            assert request.logits is not None
            output = Output(request.logits[None], slice(0, 1))
        if echoes:
            rows = [None] * (not start) + list(output.logits[: len(output.logits) - is_last])
            for token, row in zip(self.tokens[start + bool(start) : stop + 1], rows, strict=True):
                yield Echo(token, row, self._scored(token, row))
        alone(self._proposer.read(self.tokens if stop == end else self.tokens[:stop]))
        return output.part(slice(-1, None), output.rows) if is_last else None

    def _took(self, node: Node, logits: np.ndarray) -> Iterator[Event]:
        request = self.request
        now = self._clock()
        if self._written:
            count_token(self.counts, node, now - self._since)
        else:
            self.counts.prompt_seconds = now - self._since
        self._since = now
        self.tokens.append(token := node.token)
        if score := self._scored(token, logits):
            self.scores.append(score)
        yield Token(token, logits)
        if self.is_over:
            return
        ends = token in request.ends or self._is_refused
        if request.spell and not ends:
            self._text.add(request.spell(token))
        reason: Literal["stop", "length"] | None = "length" if self._left <= 0 else None
        if ends or self._text.stopped:
            reason = "stop"
        for text, count in self._text.rest() if reason else self._text.ready():
            yield Text(text, self._unsent_scores(count), node.row is not None, count)
        if reason:
            yield End(reason, self.counts, self._unsent_scores(len(self.scores)))

    def _scored(self, token: int, logits: np.ndarray | None) -> Scored | None:
        count = self.request.logprobs
        return None if count is None else scored(token, logits, count)

    def _unsent_scores(self, count: int) -> list[Scored]:
        start = self._scores_sent
        self._scores_sent += count
        return self.scores[start : start + count]
