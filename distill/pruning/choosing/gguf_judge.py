"""Scores cuts of a GGUF through llama.cpp, without torch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from distill.formats.pruning import Score
from distill.formats.samples import Sample
from distill.llamacpp import Model
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.cutting import period_of
from distill.llamacpp.layers.experts import Kept
from distill.llamacpp.layers.watching import Watcher
from distill.pruning.choosing.search import Search, excerpts, require_finite
from distill.pruning.dropping import Dropped, show_layers
from distill.pruning.texts import counted
from distill.util.files import atomic, digest, read_json, write_json
from distill.util.progress import Advance

_LEAST_LOGIT = -1e4  # A suppressed token's is minus infinity, which would make the KL undefined.


class GGUFJudge:
    """The teacher's distributions and every loss are kept in `folder`, so that a search resumes."""

    def __init__(self, teacher: Model, threads: int, folder: Path) -> None:
        self._teacher = teacher
        self._folder = folder
        self.bypass = Bypass(teacher, threads)

    def search(self, held_out: list[Sample], advance: Advance) -> Search:
        losses = partial(self.losses, samples=excerpts(held_out), advance=advance)
        return Search(self._teacher.file.depth, losses, period_of(self._teacher.file))

    def ranked(
        self, drops: list[Dropped], samples: list[Sample], advance: Advance
    ) -> list[Dropped]:
        """Puts the nearest to the teacher first."""
        if len(drops) == 1:
            return drops
        losses = dict(zip(drops, self.losses(drops, samples, advance), strict=True))
        return sorted(drops, key=losses.__getitem__)

    def losses(
        self, drops: Sequence[Dropped], samples: list[Sample], advance: Advance
    ) -> list[float]:
        stored = self._folder / f"{digest([s['token'].tolist() for s in samples])}.json"
        known = read_json(stored) if stored.exists() else {}
        for number, dropped in enumerate(drops):
            if (name := show_layers(dropped)) not in known:
                advance(number / len(drops), f"trying it without {name}")
                known[name] = self.score(dropped, samples).kl
                write_json(stored, known)
        return [known[show_layers(dropped)] for dropped in drops]

    def score(
        self,
        dropped: Dropped,
        samples: list[Sample],
        experts: Kept | None = None,
        *changes: Watcher,
    ) -> Score:
        """Scores the teacher as if it had been cut so."""
        is_whole = not (dropped or experts or changes)
        cut = partial(self._logits, dropped, experts, changes)
        return self.score_of(self._wanted if is_whole else cut, samples)

    def score_of(self, model: Callable[[list[int]], np.ndarray], samples: list[Sample]) -> Score:
        sums = np.zeros(3)
        for sample in samples:
            tokens = sample["token"].tolist()
            wanted = self._wanted(tokens)
            require_finite(self._teacher.name, float(wanted.sum()))
            given = model(tokens)
            # Row by row, they stay in the CPU's cache.
            for teacher, logits, token in zip(wanted, given, tokens[1:], strict=False):
                own = log_softmax(logits)
                kl = (np.exp(teacher) * (teacher - own)).sum()
                sums += -own[token], kl, own.argmax() == teacher.argmax()
        return Score.of(*sums / counted(samples))

    def _logits(
        self, dropped: Dropped, experts: Kept | None, changes: Sequence[Watcher], tokens: list[int]
    ) -> np.ndarray:
        return self.bypass.logits(tokens, dropped, experts, *changes)

    def _wanted(self, tokens: list[int]) -> np.ndarray:
        if not (path := self._folder / f"{digest(tokens)}.npy").exists():
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, np.stack([*map(log_softmax, self.bypass.logits(tokens))]))
        return np.asarray(np.load(path, mmap_mode="r"))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits - logits.max(), _LEAST_LOGIT)
    logprobs: np.ndarray = shifted - np.log(np.exp(shifted).sum())
    return logprobs
