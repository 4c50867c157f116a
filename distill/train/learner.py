"""A learner is what the trainer steps. It owns its loss and its measure."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill.compute.device import compute_dtype, to_device
from distill.formats.samples import Role, Sample
from distill.train.batches import Batch
from distill.train.loss import LOSSES, Columns, Loss, kl_loss, loss_and_gradient, loss_of_logits
from distill.train.optimiser import Optimiser

CHAIN = 3  # Tokens a step are counted for a chain of so many guesses.


class Guesses(NamedTuple):
    """These are a batch's guesses at one place in a chain."""

    hidden: Tensor  # [rows, width]: what the output matrix reads
    rows: np.ndarray  # of the batch. Each has the teacher's distribution for its guess.
    weight: float = 1  # in the loss


class Measure(NamedTuple):
    agreement: float  # of a chain's first guess
    kl: float
    tokens_per_step: float  # for a greedy chain that starts anywhere in an answer


class Learner(ABC):
    """A subclass gives its `guesses`, and the `columns` that score them."""

    trained: dict[str, Tensor]
    context: int
    batch_tokens: int

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.dtype = compute_dtype(device)
        self.sharded: set[str] = set()  # Each worker has only its own rows of these.
        self.flops = 0.0  # that all of its learning has needed
        self._loss: Loss = kl_loss

    def use_loss(self, name: str) -> None:
        self._loss = LOSSES[name]

    def learn(self, samples: list[Sample], rng: np.random.Generator, share: float = 1) -> Tensor:
        """Adds a `share` of the loss's gradient to those on `trained`, and gives the loss.

        It must not wait for the device.
        """
        batch = Batch(samples)
        top, logprob = batch.field("top"), batch.field("logprob")
        chain = list(self.guesses(batch, rng))
        total = torch.zeros((), device=self.device)
        gradients = []
        for hidden, rows, weight in chain:
            columns = self.columns(top[rows], rng)
            teacher = to_device(logprob[rows], self.device).float()
            value, gradient = loss_and_gradient(self._loss, hidden, columns, teacher)
            total += weight * value
            gradients.append(gradient.mul_(weight * share))
            self.flops += 4 * columns.head.numel() * len(rows)
        torch.autograd.backward([guesses.hidden for guesses in chain], gradients)
        return total / sum(guesses.weight for guesses in chain)

    @torch.no_grad()
    def measure(self, batches: Iterable[list[Sample]]) -> Measure:
        """Scores it on the samples' answers."""
        sums = sum((self._sums(Batch(samples, Role.ANSWER)) for samples in batches), np.zeros(4))
        count, agreed, kl, accepted = sums.tolist()
        return Measure(agreed / max(count, 1), kl / max(count, 1), 1 + accepted / max(count, 1))

    @abstractmethod
    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        """Yields those of each place in a chain. The last stand for any later place too.

        With `rng` it is learning: it may leave rows out, and adds the work to its `flops`.
        """

    @abstractmethod
    def columns(self, top: np.ndarray, rng: np.random.Generator | None) -> Columns:
        """Takes the teacher's top tokens. With `rng`, a sample of the columns will do."""

    @abstractmethod
    def optimiser(self) -> Optimiser: ...

    def finish(self, held_out: list[Sample]) -> None:
        """May fit a last part of itself, once it has its best weights."""
        return None

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def _sums(self, batch: Batch) -> np.ndarray:
        """Counts the chains and their right first guesses, and sums their KL and accepted runs."""
        first, *later = self.guesses(batch, None)
        right, kl = self._scored(batch, first)
        agreed = len(alive := first.rows[right[first.rows]])
        accepted = agreed
        for _ in range(CHAIN - 1):
            right = self._scored(batch, later.pop(0))[0] if later else right
            alive = alive[batch.followed(alive, 1)] + 1
            accepted += len(alive := alive[right[alive]])
        return np.array([len(first.rows), agreed, kl, accepted])

    def _scored(self, batch: Batch, guesses: Guesses) -> tuple[np.ndarray, float]:
        """Says which of all the batch's rows were guessed right, and sums their KL."""
        columns = self.columns(batch.field("top")[guesses.rows], None)
        teacher = to_device(batch.field("logprob")[guesses.rows], self.device).float()
        parts = (
            x.split(max(columns.rows_at_once, 128)) for x in (guesses.hidden, columns.top, teacher)
        )
        hits, losses = [], []
        for hidden, top, wanted in zip(*parts, strict=True):
            logits = columns.logits(hidden)
            hits.append(logits.argmax(1) == top[:, 0])
            losses.append(loss_of_logits(kl_loss, logits, top, wanted))
        right = np.zeros(len(batch.positions), bool)
        right[guesses.rows] = torch.cat(hits).cpu().numpy()
        return right, float(torch.cat(losses).sum())
