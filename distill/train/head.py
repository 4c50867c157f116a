"""Every kind of head is loaded, optimised and saved alike."""

from pathlib import Path

import torch
from torch import Tensor

from distill.compute import distributed
from distill.compute.block import Tensors
from distill.compute.device import compute_dtype
from distill.models.weights import Weights
from distill.train.checkpoint import save_student
from distill.train.optimiser import Muon


class HeadLearner:
    """A subclass chooses the `trained` tensors, and adds the rest of what a `Learner` has."""

    trained: dict[str, Tensor]
    batch_tokens = 2100

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.weights = weights
        self.shape = shape = weights.shape
        self.device = device
        self.dtype = compute_dtype(device)
        self.context = shape.context
        self.sharded: set[str] = set()  # A head is small enough for every worker to hold.
        self.tensors = {n: torch.from_numpy(weights.read(n)).to(device) for n in shape.tensors()}
        ids = weights.draft_ids()
        # This gives each token's output row, or -1 if the head does not score it.
        self.columns = torch.full((shape.vocab,), -1, device=device)
        self.columns[ids] = torch.arange(len(ids), device=device)

    def optimiser(self) -> Muon:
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
