"""Medusa heads (arXiv 2401.10774) each guess further on from the target's last hidden state.

As in Hydra (arXiv 2402.05109), each also reads the token before the one that it guesses.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distill.decode.drafters import Drafter
from distill.families.shape import HeadShape, Shape
from distill.llamacpp import Slot
from distill.methods.head import Draft, HeadMethod
from distill.methods.medusa.drafter import MedusaDrafter
from distill.methods.medusa.heads import MedusaFile, MedusaHeads
from distill.methods.medusa.layout import FAMILY, shape_for
from distill.methods.method import Candidate, Materials
from distill.models.weights import Read, Weights
from distill.train.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner


class Medusa(HeadMethod):
    name = "medusa"
    title = "Medusa heads"
    family = FAMILY
    recipe = Recipe(1.5e-3)
    generate_until = 0.65
    passes = 3
    falls_back = False
    last_resort = True

    def shape(self, teacher: Shape) -> HeadShape:
        return shape_for(teacher)

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        return min(0.35 + 0.04 * text, 0.65)

    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        from distill.methods.medusa.start import first_weights

        return first_weights(shape, draft_ids, materials)

    def learner(self, folder: Path, device: "torch.device", frozen_layers: int) -> "Learner":
        from distill.methods.medusa.learner import MedusaLearner

        return MedusaLearner(Weights(folder, head=FAMILY), device)

    def load(self, path: Path, gpu_layers: int) -> MedusaFile:
        return MedusaFile(path, gpu_layers)

    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        assert isinstance(draft, MedusaFile)
        heads = MedusaHeads(draft, targets[0].model, threads)
        return [MedusaDrafter(heads, target) for target in targets]
