"""A block draft guesses several tokens in one pass. We run DFlash's kinds, and make DSpark."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distill.decode.drafters import Drafter
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import GGUFFile
from distill.formats.run import Initialised, Trained
from distill.formats.samples import Sample
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.states import Outline
from distill.llamacpp.model import load_draft
from distill.methods.dflash.drafter import drafters, target_mismatches
from distill.methods.dflash.layout import FAMILY, DSparkShape, is_ours, shape_for
from distill.methods.head import Draft, HeadKind, HeadMethod
from distill.methods.method import Candidate, Materials
from distill.models.locating import how_to_convert
from distill.models.weights import Read, Weights
from distill.train.recipe import Recipe
from distill.util.errors import Unsupported

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner


class DFlash(HeadKind):
    name = "dflash"
    title = "a DFlash draft"
    spec_type = "draft-dflash"  # llama-server tells the variants apart by their tensors.
    reads_layers = True

    def recognises(self, config: Config) -> bool:
        is_block = re.search("DFlash|DSpark", str(config.get("architectures")))
        return bool(is_block) and not is_ours(config)

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        fix = how_to_convert(str(folder), head=True)
        raise Unsupported(f"{folder} holds {self.title}, which we can't convert. {fix}")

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

    def recognises(self, config: Config) -> bool:
        return is_ours(config)

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        return FAMILY

    def shape(self, teacher: Shape) -> HeadShape:
        return shape_for(teacher)

    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        return min(0.35 + 0.05 * text, 0.8)

    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        from distill.methods.dflash.start import first_weights

        assert isinstance(shape, DSparkShape)
        return first_weights(shape, draft_ids, materials)

    def learner(self, folder: Path, device: "torch.device", frozen_layers: int) -> "Learner":
        from distill.methods.dflash.learner import DSparkLearner

        return DSparkLearner(Weights(folder, head=FAMILY), device)

    def finish(
        self, learner: "Learner", start: Initialised, held_out: list[Sample], result: Trained
    ) -> None:
        from distill.methods.dflash.learner import DSparkLearner

        assert isinstance(learner, DSparkLearner)
        learner.fit_confidence(held_out)
