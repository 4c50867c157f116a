"""Every kind of head is loaded, optimised and saved alike."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.compute.block import Tensors
from distill.models.weights import Weights
from distill.train.checkpoint import save_student
from distill.train.learner import Learner
from distill.train.loss import Columns, all_columns
from distill.train.optimiser import Muon, Optimiser


class HeadLearner(Learner):
    """A subclass chooses the `trained` tensors, and gives its `guesses`. No head is sharded."""

    batch_tokens = 2100

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(device)
        self.weights = weights
        self.shape = shape = weights.shape
        self.context = shape.context
        self.tensors = {n: torch.from_numpy(weights.read(n)).to(device) for n in shape.tensors()}
        ids = weights.draft_ids()
        # This gives each token's output row, or -1 if the head does not score it.
        self._columns = np.full(shape.vocab, -1)
        self._columns[ids] = np.arange(len(ids))
        self._head: Tensor = self.tensors["head.weight"].to(self.dtype)

    def columns(self, top: np.ndarray, rng: np.random.Generator | None) -> Columns:
        return all_columns(self._head, self._columns[top], self.tensors.get("head.bias"))

    def optimiser(self) -> Optimiser:
        return Muon(self.trained, self.dtype)

    def final_tensors(self) -> Tensors:
        return self.tensors

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        if distributed.rank():
            return
        arrays = {name: x.detach().cpu().numpy() for name, x in self.final_tensors().items()}
        layout = self.weights.family.hf_tensors(self.shape)
        stored = {part.name: torch.tensor(part.pack(arrays.__getitem__)) for part in layout}
        save_student(self.weights.path, folder, stored)
