"""A head is a draft that reads the target's hidden states. Every kind has this much in common."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from distill.compute.work import Work
from distill.decode.drafters import Drafter
from distill.export.trimming import common_tokens
from distill.families.family import Config, Family
from distill.families.shape import HeadShape, Shape
from distill.formats.gguf_file import GGUFFile
from distill.formats.quant import BLOCK, Quant
from distill.formats.samples import Samples, token_uses
from distill.llamacpp import Slot
from distill.llamacpp.contexts.states import Outline
from distill.methods.method import Candidate, DraftRequest, Materials, Method, Untrained
from distill.models.weights import Read, outline

_DRAFT_VOCAB = 8192
_FITTED_ROWS = 48_000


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

    @abstractmethod
    def load(self, path: Path, gpu_layers: int) -> Draft: ...

    @abstractmethod
    def drafters(self, draft: Draft, targets: list[Slot], threads: int) -> list[Drafter]:
        """Takes what `load` gave, and gives a drafter for each slot. Raises if it does not fit."""

    def mismatches(self, head: GGUFFile, target: Outline) -> list[str]:
        """Says why stock llama.cpp could not run this head beside such a target."""
        return []

    def holds(self, file: GGUFFile) -> bool:
        return file.architecture == self.name

    def recognises(self, config: Config) -> bool:
        return config.get("model_type") == self.name

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        """Says how a folder that it `recognises` is laid out."""
        raise NotImplementedError


class HeadMethod(HeadKind, Method):
    """Its family's name is the method's own, and is the architecture of its GGUF."""

    family: Family
    generate_until = 0.6
    loss_at_4_bits = 0.005
    rounded = False

    @abstractmethod
    def shape(self, teacher: Shape) -> HeadShape: ...

    @abstractmethod
    def first_weights(self, shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
        """Its output rows stand for the `draft_ids`. The samples are a few, with states."""

    def family_of(self, folder: Path, target: Outline | None) -> Family:
        return self.family

    def conflict(self, *, student: bool, size: bool, quant: Quant | None) -> str | None:
        if student or size:
            return "a head takes its shape from the teacher. Drop --student and --size."
        if quant and quant.is_k_quant and not self.family.capabilities.loads:
            return f"{self.title} can't have a K-quant. Use --quant Q8_0 or Q4_0."
        return None

    def obstacle(self, request: DraftRequest) -> str | None:
        if not (request.loads_target or request.method == self.name):
            return "A server gives no hidden states, and the target is not loaded to read them"
        if request.target and outline(request.target) != outline(request.teacher.path):
            return "The target has another shape than the teacher"
        if not request.teacher.has_readable_tables:
            return "The teacher's embedding or output matrix can't be read"
        return None

    def candidates(self, request: DraftRequest) -> list[Candidate]:
        if request.student or request.size:
            return []
        return [Candidate(self, self.shape(request.teacher.shape), request.teacher)]

    def work(self, candidate: Candidate, written_tokens: int) -> Work:
        """The teacher's embedding and output matrix are in memory too, in three forms."""
        work = super().work(candidate, written_tokens)
        return replace(work, memory=work.memory + 12 * candidate.source.shape.outer_parameters)

    def initialise(self, candidate: Candidate, materials: Materials) -> Untrained:
        teacher = materials.teacher.shape
        shape = self.shape(replace(teacher, vocab=materials.target.vocab_size))
        uses = token_uses(materials.samples, teacher.vocab)[: shape.vocab]
        keys = materials.target.file.tokenizer_keys()
        draft_ids = np.array(common_tokens(keys, shape.draft_vocab, uses))
        fitted = Samples.of(list(materials.with_states.spread(_FITTED_ROWS)))
        first = self.first_weights(shape, draft_ids, replace(materials, samples=fitted))
        return Untrained(shape, first, draft_ids)


def draft_vocab(teacher: Shape) -> int:
    """Says how many of the teacher's tokens a head scores."""
    return min(max(_DRAFT_VOCAB, teacher.vocab // 8), teacher.vocab) // BLOCK * BLOCK
