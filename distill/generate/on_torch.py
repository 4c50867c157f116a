"""Writes on torch, in bursts of steps that never leave the device.

The device knows nothing of a turn's end, and writes on to the end of the burst. The host then
drops what came after the turn, and refills the places of finished conversations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.engine.scheduler import Scheduler
from distill.generate.conversation import Conversation
from distill.generate.networks import Network
from distill.generate.pages import PAGE, Attend, Owned, Pages
from distill.generate.reading import as_features, normalised, ranked
from distill.generate.writer import ConversationWriter
from distill.llamacpp import Model

BURST = 24  # steps. Each turn wastes half as many, and the device waits between two bursts.

_READ = 2048  # tokens of prompts in a pass


class Orders(NamedTuple):
    """Has a row for each sequence."""

    positions: Tensor  # of each step
    given: Tensor  # for each step: its token, or -1 for the one that was drawn last
    may_end: Tensor  # for each step
    temperature: Tensor


class Burst(NamedTuple):
    """Each is [sequences, steps, ...]."""

    drawn: Tensor
    top: Tensor
    logprob: Tensor
    features: Tensor


def burst(
    network: Network,
    attention: Callable[[Tensor], Attend],
    orders: Orders,
    is_end: Tensor,
    layers: Sequence[int],
    rng: torch.Generator | None = None,
) -> Burst:
    """Each step runs the teacher, ranks its logits, and draws by the Gumbel-max trick."""
    steps = []
    drawn = orders.given[:, 0]
    for positions, given, may_end in zip(*(x.unbind(1) for x in orders[:3]), strict=True):
        tokens = torch.where(given < 0, drawn, given)
        logits, states = network(tokens, positions, attention(positions), layers, True)
        top, logprob = ranked(logits)
        noise = -torch.empty_like(logprob).exponential_(generator=rng).clamp_min_(1e-20).log_()
        scores = logprob + orders.temperature[:, None] * noise
        scores.masked_fill_(is_end[top] & ~may_end[:, None], -torch.inf)
        drawn = top.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        features = normalised(states) if layers else states
        steps.append((drawn, top.int(), logprob.half(), features))
    return Burst(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))


@dataclass(eq=False)
class _Job:
    conversation: Conversation
    fed: int = 0  # So many of its tokens are in its pages.
    pages: Owned = field(default_factory=list)

    @property
    def length(self) -> int:
        cells = min(len(self.conversation.tokens) + BURST, self.conversation.script.length)
        return -(-cells // PAGE) * PAGE


class TorchWriter(ConversationWriter):
    """Its conversations share so many `cells`. A head's features are the inputs of `layers`."""

    def __init__(
        self,
        network: Network,
        teacher: Model,
        at_once: int,
        cells: int,
        context: int,
        layers: Sequence[int] = (),
    ) -> None:
        super().__init__(teacher)
        self.name = network.name
        self.at_once = at_once
        self.context = min(context, cells, network.shape.context)
        self._page_count = -(-cells // PAGE)
        self._network = network
        self._layers = layers
        ends = np.isin(np.arange(teacher.vocab_size), list(teacher.end_tokens))
        self._is_end = torch.tensor(ends).to(network.device)
        self._clear()

    def _clear(self) -> None:
        self._scheduler: Scheduler[_Job] = Scheduler(self.at_once, self._page_count * PAGE)
        self._pages = Pages(self._network.shape, self._page_count, self._network.device)

    def _start(self, conversation: Conversation) -> None:
        self._scheduler.waiting.append(_Job(conversation))

    def _advance(self) -> None:
        self._seat()
        jobs = list(self._scheduler.running)
        keeps = any(job.conversation.script.keeps_features for job in jobs)
        rng = torch.Generator(self._network.device)
        rng.manual_seed(int(jobs[0].conversation.rng.integers(1 << 62)))
        attention = self._pages.stepping([job.pages for job in jobs])
        layers = self._layers if keeps else ()
        made = burst(self._network, attention, self._orders(jobs), self._is_end, layers, rng)
        for job, *own in zip(jobs, *(part.cpu().numpy() for part in made), strict=True):
            self._take(job, *own)
            if job.conversation.finished:
                self._scheduler.remove(job)
                self._pages.resize(job.pages, 0)

    def _seat(self) -> None:
        """Suspends conversations that no longer fit, and reads those that now do."""
        scheduler = self._scheduler
        for job in scheduler.give_way():
            self._pages.resize(job.pages, 0)
        groups: list[list[_Job]] = []
        while admitted := scheduler.admit(lambda job: False):
            admitted.fed = len(admitted.conversation.tokens) - 1
            if not groups or sum(job.fed for job in groups[-1]) + admitted.fed > _READ:
                groups.append([])
            groups[-1].append(admitted)
        for job in scheduler.running:
            self._pages.resize(job.pages, job.length)
        for group in groups:
            if any(job.fed for job in group):
                self._read(group)

    def _read(self, jobs: list[_Job]) -> None:
        lengths = [job.fed for job in jobs]
        positions, attend = self._pages.reading([job.pages for job in jobs], lengths)
        given = [token for job in jobs for token in job.conversation.tokens[: job.fed]]
        tokens = torch.tensor(given).to(positions.device)
        _, states = self._network(tokens, positions, attend, self._layers, False)
        if self._layers:
            parts = np.split(as_features(states), np.cumsum(lengths)[:-1])
            for job, features in zip(jobs, parts, strict=True):
                job.conversation.keep(0, features)

    def _orders(self, jobs: list[_Job]) -> Orders:
        given = np.full((len(jobs), BURST), -1)
        rules = []
        for row, job in zip(given, jobs, strict=True):
            own = job.conversation
            unfed = own.tokens[job.fed : job.fed + BURST]
            row[: len(unfed)] = unfed
            rules.append((job.fed, own.script.length - 1, len(own.tokens) - 1 + own.owed))
        start, last, may_end = np.array(rules).T[..., None]
        positions = start + np.arange(BURST)
        temperature = np.array([job.conversation.turn.temperature for job in jobs], np.float32)
        arrays = np.minimum(positions, last), given, positions >= may_end, temperature
        return Orders(*(torch.tensor(array).to(self._network.device) for array in arrays))

    def _take(
        self,
        job: _Job,
        drawn: np.ndarray,
        top: np.ndarray,
        logprob: np.ndarray,
        features: np.ndarray,
    ) -> None:
        conversation = job.conversation
        steps = first = min(len(conversation.tokens) - 1 - job.fed, BURST)
        if first < BURST:
            before = conversation.written
            conversation.take(drawn[first:].tolist(), top[first:].copy(), logprob[first:].copy())
            steps += conversation.written - before
        conversation.keep(job.fed, features[:steps])
        job.fed = min(job.fed + steps, len(conversation.tokens) - 1)
