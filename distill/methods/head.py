"""A head is a draft that reads the target's hidden states. Every kind has this much in common."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from distill.compute.work import Work
from distill.decode.drafters import Drafter
from distill.export.trimming import common_tokens
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import GGUFFile
from distill.formats.quant import BLOCK, Quant
from distill.formats.samples import token_uses
from distill.llamacpp import Slot
from distill.llamacpp.bindings.architectures import UNSEEN_LAYERS
from distill.llamacpp.contexts.states import Outline, hides_layers
from distill.methods.method import Candidate, DraftRequest, Materials, Method, Untrained
from distill.models.weights import Read, Weights, outline

if TYPE_CHECKING:
    import torch

    from distill.train.learner import Learner

_DRAFT_VOCAB = (8192, 8), (16384, 4)  # At least and at most so many tokens, or one in so many.
_LEAST_USES = 2
FITTED_ROWS = 24_000
_HEAD_SIZE = 256


class Draft(Protocol):
    """This is a draft's file, once it is loaded."""

    name: str
    file: GGUFFile

    @property
    def step_bytes(self) -> int:
        """One guess reads this many bytes of weights."""


class HeadKind(ABC):
    """This is all that it takes to run a kind of head, whoever made it."""

    name: str
    title: str
    spec_type: str | None = None  # This is llama-server's `--spec-type`, if that can run it.
    reads_layers = False  # It reads the inputs of the target's layers, and not only its last state.
    tunable = False  # We can train one further, whoever made it.
    # A layer past the last stands for this state, in the architectures that give it.
    past_the_last: tuple[int, Container[str]] = 0, ()

    @abstractmethod
    def load(self, path: Path, gpu_layers: int) -> Draft: ...

    @abstractmethod
    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        """Takes what `load` gave, and gives a drafter for each slot. Raises if it does not fit."""

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        """Says why this head does not fit such a target."""
        return []

    def stock_obstacle(self, architecture: str) -> str | None:
        """Says why only our decoder can run it, beside a target of this architecture."""
        if not self.spec_type:
            return f"stock llama.cpp can't load {self.title}"
        if self.reads_layers and hides_layers(architecture):
            return (
                f"stock llama.cpp does not show {self.title} the layers of a {architecture} model"
            )
        return None

    def holds(self, file: GGUFFile) -> bool:
        return file.architecture == self.name

    def sidecar_kind(self, file: GGUFFile) -> str:
        """llama.cpp looks for this at the start of the file's name."""
        return self.name

    def recognises(self, config: Config) -> bool:
        return config.get("model_type") == self.name

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        """Says how a folder that it `recognises` is laid out, or if it is `tunable` a GGUF."""
        raise NotImplementedError

    def learner_of(
        self, head: Weights, device: "torch.device", target: Weights | None
    ) -> "Learner":
        """A `tunable` kind has this. Only a head that was trained before needs its `target`."""
        raise NotImplementedError

    def training_obstacle(self, request: DraftRequest, *, is_named: bool) -> str | None:
        if not (request.loads_target or is_named):
            return "A server gives no hidden states, and the target is not loaded to read them"
        if request.target and outline(request.target) != outline(request.teacher.path):
            return "The target has another shape than the teacher"
        if not request.teacher.has_readable_tables:
            return "The teacher's embedding or output matrix can't be read"
        if self.reads_layers and (name := request.teacher.family.name) in UNSEEN_LAYERS:
            return f"llama.cpp does not give a {name} model's hidden states"
        return None


class HeadMethod(HeadKind, Method):
    """Its family's name is the architecture of its GGUF."""

    family: Family
    generate_until = 0.55
    loss_at_4_bits = 0.005
    rounded = False

    @abstractmethod
    def shape(self, teacher: Shape) -> HeadShape: ...

    @abstractmethod
    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        """Its output rows stand for the `draft_ids`."""

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        return self.family

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        if student or size:
            return (
                "a head takes its shape from the teacher, or from a --student that is such a head. "
                "Drop --student and --size."
            )
        if quant and quant.is_k_quant and not self.family.capabilities.loads:
            return f"{self.title} can't have a K-quant. Use --quant Q8_0 or Q4_0."
        return None

    def obstacle(self, request: DraftRequest) -> str | None:
        return self.training_obstacle(request, is_named=request.method == self.name)

    def timed_shape(self, candidate: Candidate, target: Shape) -> Shape:
        return self.shape(target)

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        if request.student or request.size:
            return []
        return [Candidate(self, self.shape(request.teacher.shape), request.teacher)]

    def work(self, candidate: Candidate, written_tokens: int) -> Work:
        """The teacher's tables are in memory in three forms, beside the states that are fitted."""
        work, features = super().work(candidate, written_tokens), candidate.features
        rows = min(written_tokens, FITTED_ROWS)
        memory = 12 * candidate.source.shape.outer_parameters + 24 * features * (rows + features)
        fitting = (8 * rows + 40 * features) * features**2
        return replace(work, memory=work.memory + memory, exact_flops=fitting)

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        teacher = replace(materials.teacher.shape, vocab=materials.target.vocab_size)
        uses = token_uses(materials.samples, materials.teacher.shape.vocab)[: teacher.vocab]
        keys = materials.target.file.tokenizer_keys()
        shape = replace(self.shape(teacher), draft_vocab=draft_vocab(teacher, uses))
        draft_ids = np.array(common_tokens(keys, shape.draft_vocab, uses))
        return Untrained(shape, self.first_weights(shape, draft_ids, materials), draft_ids)


def draft_vocab(teacher: Shape, uses: np.ndarray | None = None) -> int:
    """Says how many tokens a head scores. More text `uses` more of them often enough to learn."""
    used = 0 if uses is None else int(np.count_nonzero(uses >= _LEAST_USES))
    least, most = (max(size, teacher.vocab // share) for size, share in _DRAFT_VOCAB)
    return min(max(used, least), most, teacher.vocab) // BLOCK * BLOCK


def tapped_layers(teacher: Shape) -> tuple[int, ...]:
    """Gives an early layer, a late one and the last, whose inputs a head reads."""
    last = teacher.layers - 1
    return min(2, max(last // 2, 1), last), min(3 * teacher.layers // 4, last), last


def head_size(teacher: Shape) -> int:
    """A wide attention head can tell the places of a text apart, which copying needs."""
    return min(max(1 << (teacher.hidden // 3).bit_length() - 1, BLOCK), _HEAD_SIZE)
