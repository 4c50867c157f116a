"""Every kind of head is loaded, optimised and saved alike."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distill.compute import distributed
from distill.compute.block import Tensors
from distill.families.shape import HeadShape
from distill.models.weights import Weights
from distill.train.checkpoint import save_student
from distill.train.learner import Learner
from distill.train.loss import Columns, all_columns, sampled_columns
from distill.train.optimiser import Muon, Optimiser


class HeadLearner(Learner):
    """A subclass chooses the `trained` tensors, and gives its `guesses`. No head is sharded."""

    batch_tokens = 2100

    def __init__(
        self, weights: Weights, device: torch.device, target: Weights | None = None
    ) -> None:
        """A head that was trained before comes with its `target`, whose tables it may borrow."""
        super().__init__(device)
        self.weights = weights
        self.shape = shape = weights.shape
        assert isinstance(shape, HeadShape)
        self.context = shape.context
        self.is_tuned = bool(target)
        self._borrowed = shape.borrowed
        arrays = {name: weights.read(name) for name in shape.tensors()}
        arrays |= {name: target.table(name)[: shape.vocab] for name in shape.borrowed if target}
        self.tensors = {name: torch.from_numpy(x).to(device) for name, x in arrays.items()}
        ids = weights.draft_ids()
        # This gives each token's output row, or -1 if the head does not score it.
        self._columns = np.full(shape.vocab, -1)
        self._columns[ids] = np.arange(len(ids))
        self._head: Tensor = self.tensors["head.weight"].to(self.dtype)

    def start_training(self) -> None:
        """Adds a mixing before the output matrix, if that is its own to fold the mixing into."""
        if "head.weight" not in self._borrowed:
            self.trained["mixing"] = torch.eye(self.shape.hidden, device=self.device)
        for weight in self.trained.values():
            weight.requires_grad_()

    def mixed(self, hidden: Tensor) -> Tensor:
        hidden, mixing = hidden.to(self.dtype), self.trained.get("mixing")
        return hidden if mixing is None else hidden @ mixing.to(self.dtype).T

    def columns(self, top: np.ndarray, rng: np.random.Generator | None) -> Columns:
        bias = self.tensors.get("head.bias")
        if rng and bias is None and len(self._head) == self.shape.vocab:
            return sampled_columns(self._head, self._columns[top], rng, self.dtype)
        return all_columns(self._head, self._columns[top], bias)

    def optimiser(self) -> Optimiser:
        return Muon(self.trained, self.dtype)

    def final_tensors(self) -> Tensors:
        if "mixing" not in self.trained:
            return dict(self.tensors)
        return self.tensors | {"head.weight": self.tensors["head.weight"] @ self.trained["mixing"]}

    @torch.no_grad()
    def save(self, folder: Path) -> None:
        if distributed.rank():
            return
        arrays = {name: x.detach().cpu().numpy() for name, x in self.final_tensors().items()}
        layout = self.weights.family.hf_tensors(self.shape)
        stored = {part.name: torch.tensor(part.pack(arrays.__getitem__)) for part in layout}
        # SpecForge and speculators load this mask of the tokens that it scores.
        has_mask = self.is_tuned and len(self._head) < self.shape.vocab
        added = {"t2d": torch.from_numpy(self._columns >= 0)} if has_mask else {}
        save_student(self.weights.path, folder, stored, added)
