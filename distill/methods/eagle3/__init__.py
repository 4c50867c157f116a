"""An EAGLE-3 head (arXiv 2503.01840) is one block that reads three of the target's states."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distill.decode.drafters import Drafter
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.states import NEXTN, Outline
from distill.llamacpp.model import load_draft
from distill.methods.eagle3.drafter import drafters, target_mismatches
from distill.methods.eagle3.layout import FAMILY, shape_for
from distill.methods.eagle3.published import is_ours, published_family
from distill.methods.head import Draft, HeadMethod
from distill.methods.method import Candidate, Materials
from distill.models.weights import Read, Weights
from distill.train.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner


class Eagle3(HeadMethod):
    name = "eagle3"
    title = "an EAGLE-3 head"
    family = FAMILY
    recipe = Recipe(1.5e-3)
    passes = 4
    spec_type = "draft-eagle3"
    reads_layers = True
    tunable = True
    past_the_last = NEXTN, architectures.NEXTN

    def recognises(self, config: Config) -> bool:
        """The authors' own heads call themselves plain llamas."""
        return config.get("model_type") == "llama" or "Eagle3" in str(config.get("architectures"))

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        return FAMILY if folder.is_file() or is_ours(folder) else published_family(folder, target)

    def shape(self, teacher: Shape) -> HeadShape:
        return shape_for(teacher)

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        return min(0.45 + 0.042 * text, 0.8)

    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        from distill.methods.eagle3.start import first_weights

        return first_weights(shape, draft_ids, materials)

    def learner(self, folder: Path, device: "torch.device", frozen_layers: int) -> "Learner":
        return self.learner_of(Weights(folder, head=FAMILY), device, None)

    def learner_of(
        self, head: Weights, device: "torch.device", target: Weights | None
    ) -> "Learner":
        from distill.methods.eagle3.learner import Eagle3Learner

        return Eagle3Learner(head, device, target)

    def load(self, path: Path, gpu_layers: int) -> Model:
        return load_draft(path, gpu_layers)

    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        assert isinstance(draft, Model)
        return drafters(draft, targets, threads)

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return target_mismatches(head, target)
