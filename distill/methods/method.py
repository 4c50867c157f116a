"""A `Method` tells the planner and the pipeline all that is particular to one kind of draft.

Planning and decoding run without torch, so a method imports it only inside the calls that need it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from math import log
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from distill.compute.work import Work
from distill.families.family import Family
from distill.families.shape import HeadShape, Shape
from distill.formats.quant import Quant
from distill.formats.run import Initialised, Trained
from distill.formats.samples import Sample, Samples
from distill.llamacpp import Model
from distill.llamacpp.vocabulary.matching import Vocabulary
from distill.models.weights import Read, Weights
from distill.train.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from distill.methods.head import HeadKind
    from distill.train.learner import Learner


@dataclass(frozen=True)
class DraftRequest:
    """These are the options of a run that decide which drafts it could make."""

    teacher: Weights
    teacher_url: str | None  # This server writes the teacher's text.
    loads_target: bool
    target: Path | None  # This is set if the user gave one, or if the teacher is a GGUF.
    student: Weights | None
    sibling: Weights | None  # This is the off-the-shelf draft.
    donors: tuple[Weights, ...]  # These stand in where there is none.
    heads: tuple[tuple[HeadKind, Weights], ...]  # These fit the target, and can be tuned.
    method: str
    size: str | int | None
    quant: Quant | None  # None leaves it to be measured.
    has_much_to_teach: bool  # The run is long, or has the user's own text.


@dataclass(frozen=True)
class Candidate:
    """`method` could make a draft of this `shape` from the model `source`."""

    method: Method
    shape: Shape
    source: Weights
    frozen_layers: int = 0
    agreement: float | None = None  # The source has this as it comes, if that is known.
    stored_size: int | None = None  # Its run was started with this.

    @property
    def family(self) -> Family:
        return self.method.family or self.source.family

    @property
    def trained_parameters(self) -> int:
        return (self.shape.layers - self.frozen_layers) * self.shape.block_parameters

    @property
    def captured_layers(self) -> tuple[int, ...]:
        """The cache keeps what enters these layers of the teacher."""
        return self.method.captured(self.shape) if isinstance(self.shape, HeadShape) else ()

    @property
    def features(self) -> int:
        return self.shape.features if isinstance(self.shape, HeadShape) else 0


@dataclass(frozen=True)
class Materials:
    """A draft is initialised from these. Its training `samples` are in the `target`'s tokens."""

    teacher: Weights
    target: Model  # Only its tokenizer is loaded.
    samples: Samples
    with_states: Samples  # These are the same, but for a head the teacher may have to read each.
    written_tokens: int
    device: torch.device
    scratch: Path
    seed: int


@dataclass(frozen=True)
class Untrained:
    shape: Shape
    read: Read
    draft_ids: np.ndarray | None = None  # A head scores only these tokens.
    result: Initialised = field(default_factory=Initialised)


class Method(ABC):
    name: str
    title: str  # Messages call the draft this.
    first_step = "initialise"  # This says what its second stage does.
    recipe: Recipe
    generate_until: float  # The teacher writes until this share of the budget is spent.
    passes: int  # A run that is sized by tokens trains on its text this many times.
    loss_at_4_bits: float  # Agreement falls by about this much.
    brief_answers = False  # It learns more from many brief answers than from a few whole ones.
    falls_back = True  # If it is named and has an obstacle, the choice goes on as for `auto`.
    last_resort = False  # `auto` weighs it only where no other head can be made.
    rounded = True  # Its draft is a language model, which can be fitted to 4-bit grids.
    improves = False  # Its source is a draft already, which the result must beat.
    family: Family | None = None  # A draft that has none of its own keeps its source's.

    def title_of(self, stage: str) -> str:
        """Flags and JSON call the second stage `prune`, whatever it does."""
        return self.first_step if stage == "prune" else stage

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        """Says why options that were given can't go with `--method` of this name."""
        return None

    def obstacle(self, request: DraftRequest) -> str | None:
        """Says why this teacher or target rules the method out."""
        return None

    @abstractmethod
    def candidates(self, request: DraftRequest) -> list[Candidate]:
        """Gives none if the options ask for another method's kind of draft."""

    def off_the_shelf(self, request: DraftRequest) -> list[Candidate]:
        """Gives the models that could draft untrained, each with its predicted `agreement`."""
        return []

    @abstractmethod
    def forecast(self, candidate: Candidate, teacher: Shape, text: float) -> float:
        """Predicts agreement. `text` is the log of the teacher's tokens, in hundred thousands."""

    def work(self, candidate: Candidate, written_tokens: int) -> Work:
        return Work(memory=8 * candidate.shape.largest_tensor, disk=4 * candidate.shape.parameters)

    def timed_shape(self, candidate: Candidate, target: Shape) -> Shape | None:
        """A head is timed in a shape that suits the `target`, which may be a smaller stand-in."""
        return None

    def captured(self, shape: HeadShape) -> tuple[int, ...]:
        return shape.target_layers

    def caveat(self, candidate: Candidate) -> str | None:
        """The plan says this of the draft that it picks."""
        return None

    def check_student(self, student: Weights, vocabulary: Vocabulary, target: object) -> None:
        """Raises before any long work if it can't start from this model."""
        return None

    @abstractmethod
    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained: ...

    def frozen_layers(self, candidate: Candidate, start: Initialised) -> int:
        """Says how many of the first layers are not trained."""
        return candidate.frozen_layers

    def learner(self, folder: Path, device: torch.device, frozen_layers: int) -> Learner:
        from distill.train.model import ModelLearner

        return ModelLearner(folder, device, frozen_layers)

    def finish(
        self, learner: Learner, start: Initialised, held_out: list[Sample], result: Trained
    ) -> None:
        """May adjust the trained weights, and the `result`, before they are saved."""
        return None

    def f16_layers(self, start: Initialised) -> int:
        """Says how many of the first layers must not be quantised."""
        return 0


def sibling_agreement(teacher: Shape, sibling: Shape) -> float:
    """Predicts how well a smaller pretrained model of the teacher's family agrees as it comes."""
    return 0.81 + 0.03 * log(sibling.parameters / teacher.active_parameters)
