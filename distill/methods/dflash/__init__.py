"""A block draft guesses several tokens in one pass. We tune any kind, and make DSpark."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distill.decode.drafters import Drafter
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import Model, Slot
from distill.llamacpp.bindings import architectures
from distill.llamacpp.contexts.states import LAST_OUTPUT, Outline
from distill.llamacpp.model import load_draft
from distill.methods.dflash.drafter import drafters, target_mismatches
from distill.methods.dflash.layout import FAMILY, BlockShape, shape_for
from distill.methods.dflash.published import folder_family
from distill.methods.head import Draft, HeadKind, HeadMethod
from distill.methods.method import Candidate, Materials
from distill.models.weights import Read, Weights
from distill.train.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner


class DFlash(HeadKind):
    name = "dflash"
    title = "a DFlash draft"
    spec_type = "draft-dflash"  # llama-server tells the variants apart by their tensors.
    reads_layers = True
    tunable = True
    past_the_last = LAST_OUTPUT, architectures.LAST_OUTPUT

    def recognises(self, config: Config) -> bool:
        return bool(re.search("DFlash|DSpark", str(config.get("architectures"))))

    def sidecar_kind(self, file: GGUFFile) -> str:
        return DSpark.name if "markov_w1.weight" in file.tensors else DFlash.name

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        return FAMILY if folder.is_file() else folder_family(folder, target)

    def learner_of(
        self, head: Weights, device: "torch.device", target: Weights | None
    ) -> "Learner":
        from distill.methods.dflash.learner import BlockLearner

        return BlockLearner(head, device, target)

    def load(self, path: Path, gpu_layers: int) -> Model:
        return load_draft(path, gpu_layers)

    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        assert isinstance(draft, Model)
        return drafters(draft, targets, threads)

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        return target_mismatches(head, target)


class DSpark(DFlash, HeadMethod):
    """DSpark (arXiv 2607.05147) adds a Markov head and a confidence head to DFlash."""

    name = "dspark"
    title = "a DSpark draft"
    family = FAMILY
    recipe = Recipe(1.5e-3)
    passes = 4

    def shape(self, teacher: Shape) -> HeadShape:
        return shape_for(teacher)

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        return min(0.35 + 0.05 * text, 0.8)

    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        from distill.methods.dflash.start import first_weights

        assert isinstance(shape, BlockShape)
        return first_weights(shape, draft_ids, materials)

    def learner(self, folder: Path, device: "torch.device", frozen_layers: int) -> "Learner":
        return self.learner_of(Weights(folder, head=FAMILY), device, None)
