"""Works out what a draft is, and loads it."""

from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType

from distill.decode.drafters.trimmed import is_trimmed
from distill.decode.self_draft import MOST_KEPT, self_draft
from distill.export.cached import as_gguf
from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.rundir import run_draft
from distill.llamacpp import Model
from distill.llamacpp.devices.fitting import Needs
from distill.llamacpp.model import load_draft
from distill.llamacpp.vocabulary.matching import is_foreign
from distill.methods import fetched_head, head_of, heads
from distill.methods.head import Draft
from distill.methods.mtp import Mtp
from distill.util.progress import note

# A draft is of one of these kinds, or it is a head and has its method's name.
LOOKUP = "lookup"
SELF = "self"
MODEL = "model"
TRANSLATED = "translated"
MTP = Mtp.name
AUTO = "auto"  # `eval/choosing.py` turns this into one of the others.
_MANY = 4096  # tokens


@dataclass(frozen=True)
class DraftSource:
    """This is a draft once its name has been resolved."""

    origin: Path | str  # Its GGUF, or LOOKUP, SELF or MTP, which need no file.
    gpu_layers: int = 0

    @classmethod
    def of(cls, draft: str | Path, target: Path, gpu_layers: int) -> "DraftSource":
        """A run's folder stands for its fastest file."""
        file = None if is_fileless(draft) else draft_gguf(run_draft(draft, fastest=True), target)
        return cls(file or draft, gpu_layers)

    @property
    def is_own_head(self) -> bool:
        """The target must then be loaded with its multi-token head."""
        return self.origin == MTP

    @property
    def is_head(self) -> bool:
        return isinstance(self.origin, Path) and bool(head_of(self.origin))

    def bytes_beside(self, target: Path) -> float:
        """Says how much it adds to the target's weights."""
        if isinstance(self.origin, Path):
            return gguf_bytes(self.origin)
        return (self.origin == SELF) * MOST_KEPT * gguf_bytes(target)

    def bytes_a_token(self, target: Path) -> float:
        """Estimates what each token of the target's context adds to its own cache."""
        if self.origin == LOOKUP:
            return 0
        file = GGUFFile(self.origin if isinstance(self.origin, Path) else target)
        layers = Needs(file, _MANY, GGMLQuantizationType.F16).cache / _MANY
        return layers[-1] if self.origin == MTP else layers.sum()

    def load_for(self, target: Model, threads: int) -> Draft | None:
        if self.origin == LOOKUP:
            return None
        if self.origin == SELF:
            return self_draft(target, self.gpu_layers, threads)
        if self.origin == MTP:
            return Mtp().own(target)
        draft = load(Path(self.origin), self.gpu_layers)
        if kind_of(draft, target) == TRANSLATED:
            note(
                f"{draft.name} has another vocabulary, so its guesses are translated through text."
            )
        return draft


def is_fileless(draft: object) -> bool:
    """A folder that is called `mtp` or `auto` is still that folder."""
    return draft in (LOOKUP, SELF) or (draft in (MTP, AUTO) and not Path(str(draft)).exists())


def draft_gguf(draft: str | Path, target: Path | None = None) -> Path:
    return as_gguf(draft, fetched_head(draft, target), target)


def load(path: Path, gpu_layers: int) -> Draft:
    """A model with a trimmed head runs from a copy, so its own weights stay on disk."""
    if head := head_of(file := GGUFFile(path)):
        return head.load(path, gpu_layers)
    model = load_draft(path, gpu_layers, vocab_only=is_trimmed(file, gpu_layers))
    model.require_causal()
    return model


def kind_of(draft: Draft | None, target: Model) -> str:
    if not draft:
        return LOOKUP
    if head := head_of(draft.file):
        return head.name
    assert isinstance(draft, Model)
    if not (draft.has_tokenizer and target.has_tokenizer):  # Dummy models are only timed.
        return MODEL
    return TRANSLATED if is_foreign(target.vocabulary, draft.vocabulary) else MODEL


def spec_type(kind: str, architecture: str) -> str | None:
    """Gives llama-server's `--spec-type` for a kind of draft, if it can run it for a target."""
    if head := heads().get(kind):
        return None if head.stock_obstacle(architecture) else head.spec_type
    return {LOOKUP: "ngram-simple", MODEL: "draft-simple"}.get(kind)
