"""These functions load any kind of draft, and make it ready to propose."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from distill.decode.cost import (
    LARGEST_BATCH,
    ON_CPU,
    ON_GPU,
    ON_KERNEL,
    AssumedCosts,
    Costs,
    step_work,
)
from distill.decode.drafters import Drafter, NeuralDrafter
from distill.decode.drafters.block import BlockDrafter
from distill.decode.drafters.foreign import ForeignDrafter
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.proposers import Proposer, require_length
from distill.decode.proposers.controller import Controller
from distill.decode.proposers.fixed import FixedLength
from distill.decode.proposers.steady import USUAL_WIDTH, Steady
from distill.decode.self_draft import MOST_KEPT, self_draft
from distill.export.cached import as_gguf
from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.rundir import run_draft
from distill.llamacpp import Context, Model, open_context
from distill.llamacpp.draft import DraftContext
from distill.llamacpp.model import load_draft
from distill.llamacpp.token_bytes import TokenBytes
from distill.llamacpp.trimmed import TrimmedContext, is_trimmed
from distill.llamacpp.vocab import is_foreign
from distill.methods import fetched_head, head_of, heads
from distill.methods.head import Draft
from distill.methods.mtp import Mtp
from distill.util.errors import BadValue
from distill.util.progress import note

# A draft is of one of these kinds, or it is a head and has its method's name.
LOOKUP = "lookup"
SELF = "self"
MODEL = "model"
TRANSLATED = "translated"
MTP = Mtp.name
AUTO = "auto"  # `eval/choosing.py` turns this into one of the others.

_USUAL_SHARE = 0.15  # A guess takes this share of an unknown target's step.
_OVERHEAD = 1.3  # A small model takes longer than its size suggests.

Source = Path | str  # This is a GGUF, or a word that needs no file.


def is_fileless(draft: object) -> bool:
    """A folder that is called `mtp` or `auto` is still that folder."""
    return draft in (LOOKUP, SELF) or (draft in (MTP, AUTO) and not Path(str(draft)).exists())


def draft_source(draft: str | Path, target: Path) -> Source:
    """A run's folder stands for its fastest file."""
    return draft if is_fileless(draft) else draft_gguf(run_draft(draft, fastest=True), target)


def draft_gguf(draft: str | Path, target: Path | None = None) -> Path:
    return as_gguf(draft, fetched_head(draft, target), target)


def draft_bytes(target: Path, sources: Iterable[Source]) -> float:
    """Says how much these drafts add to the target's weights."""
    return sum(
        gguf_bytes(source)
        if isinstance(source, Path)
        else (source == SELF) * MOST_KEPT * gguf_bytes(target)
        for source in sources
    )


def load(path: Path, gpu_layers: int) -> Draft:
    """A model with a trimmed head runs from a copy, so its own weights stay on disk."""
    if head := head_of(file := GGUFFile(path)):
        return head.load(path, gpu_layers)
    model = load_draft(path, gpu_layers, vocab_only=is_trimmed(file, gpu_layers))
    model.require_causal()
    return model


def load_for(target: Model, source: Source, gpu_layers: int, threads: int) -> Draft | None:
    if source == LOOKUP:
        return None
    if source == SELF:
        return self_draft(target, gpu_layers, threads)
    if source == MTP:
        return Mtp().own(target)
    draft = load(Path(source), gpu_layers)
    if kind_of(draft, target) == TRANSLATED:
        note(f"{draft.name} has another vocabulary, so its guesses are translated through text.")
    return draft


def kind_of(draft: Draft | None, target: Model) -> str:
    if not draft:
        return LOOKUP
    if head := head_of(draft.file):
        return head.name
    assert isinstance(draft, Model)
    if not (draft.has_tokenizer and target.has_tokenizer):  # Dummy models are only timed.
        return MODEL
    return TRANSLATED if is_foreign(target.vocabulary, draft.vocabulary) else MODEL


def spec_type(kind: str) -> str | None:
    """Gives llama-server's `--spec-type` for a kind of draft, if it can run that kind."""
    if head := heads().get(kind):
        return head.spec_type
    return {LOOKUP: "ngram-simple", MODEL: "draft-simple"}.get(kind)


def drafter_for(
    target: Context | None, draft: Draft, size: int, threads: int, scratch: Path | None = None
) -> NeuralDrafter:
    """Any file that the drafter needs goes in `scratch`, or else in the cache."""
    if head := head_of(draft.file):
        if not target:
            raise BadValue(
                f"{draft.name} reads the target's hidden states, which llama_cpp.Llama can't give "
                "it. Use distill.Llama(draft_model=...)."
            )
        return head.drafter(draft, target, threads)
    assert isinstance(draft, Model)
    foreign = target and kind_of(draft, target.model) == TRANSLATED
    if foreign:  # It may need more tokens for the same text.
        size = size * 3 // 2
    if is_trimmed(draft.file, draft.gpu_layers):
        context: Context = TrimmedContext(draft, size, threads, scratch)
    elif draft.gpu_layers and not draft.is_recurrent:  # Translating reads unlikely tokens too.
        context = DraftContext(draft, size, threads, only_best=not foreign)
    else:
        context = open_context(draft, size, threads)
    if target and foreign:
        own = ModelDrafter(context, context.vocab_size)
        return ForeignDrafter(own, TokenBytes(target.model), TokenBytes(draft))
    return ModelDrafter(context, (target or context).vocab_size)


class Drafting:
    """Without a `draft` it has lookup alone. `target` may be None where it is not ours to see."""

    def __init__(
        self, target: Context | None, draft: Draft | None, size: int, threads: int
    ) -> None:
        model = drafter_for(target, draft, size, threads) if draft else None
        known = target or draft
        assert isinstance(known, Context | Model)
        lookup = LookupDrafter(known.vocab_size)
        self._on_gpu = bool(target and target.model.gpu_layers)
        share = _share(draft, target.model) if target and draft else _USUAL_SHARE
        # On a GPU, each number of leaves is another shape.
        self._takes_trees = not target or (target.takes_trees and not self._on_gpu)
        self.drafter: Drafter = model or lookup
        self.controller = Controller(lookup, model, Costs(share))
        on_cpu = ON_KERNEL if target and target.workspace else ON_CPU
        assumed = AssumedCosts(share, ON_GPU if self._on_gpu else on_cpu)
        self._untimed = partial(Controller, lookup, model, assumed, branches=False)
        self._timed = Steady(self.controller) if self._on_gpu else self.controller

    def forget(self, kept: list[int]) -> None:
        """Leaves the draft no more of an earlier context than these tokens."""
        self.drafter.align(kept, 0)
        if isinstance(self.drafter, NeuralDrafter):
            self.drafter.backlog(kept)  # One that translates forgets only when it is next asked.

    def proposer(
        self, draft_max: int | None, *, branches: bool = True, timed: bool = True
    ) -> Proposer:
        """None leaves every choice to the controller.

        Logits can vary with a batch's shape. Without `timed`, shapes depend on the text alone.
        """
        require_length(draft_max)
        if isinstance(self.drafter, BlockDrafter):
            self.drafter.draft_at_most(draft_max or LARGEST_BATCH - 1)
        if draft_max:
            return FixedLength(self.drafter, int(draft_max), padded=self._on_gpu)
        if draft_max is not None:
            return Proposer()
        if timed:
            self.controller.branches = branches and self._takes_trees
            return self._timed
        untimed = self._untimed()
        untimed.width = USUAL_WIDTH if self._on_gpu else 0
        return untimed


def _share(draft: Draft, target: Model) -> float:
    """Makes a first guess at what a guess costs, in target steps."""
    on_gpu = bool(target.gpu_layers)
    layers = 1 if head_of(draft.file) or not isinstance(draft, Model) else draft.file.depth
    own = step_work(_OVERHEAD * draft.step_bytes, layers, on_gpu)
    return own / step_work(target.step_bytes, target.file.depth, on_gpu)
