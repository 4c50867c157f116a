"""A draft, loaded and ready to propose in any mode."""

from functools import partial
from pathlib import Path

from distill.decode.cost import ON_CPU, ON_GPU, ON_KERNEL, AssumedCosts, Costs
from distill.decode.drafters import Drafter, NeuralDrafter
from distill.decode.drafters.foreign import ForeignDrafter
from distill.decode.drafters.lookup import LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.proposers import Proposer
from distill.decode.proposers.controller import Controller
from distill.decode.proposers.fixed import FixedLength
from distill.decode.self_draft import self_draft
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import (
    HEAD_TOKENS,
    MEDUSA,
    Context,
    HeadContext,
    Model,
    Spelling,
    TrimmedContext,
)
from distill.llamacpp.vocab import is_foreign
from distill.methods.eagle3.drafter import EagleDrafter
from distill.methods.medusa.drafter import MedusaDrafter
from distill.methods.medusa.heads import MedusaFile, MedusaHeads
from distill.util.errors import BadValue
from distill.util.progress import note

LOOKUP, SELF = FILELESS = "lookup", "self"
MODEL, EAGLE3, TRANSLATED = "model", "eagle3", "translated"  # the other kinds, with MEDUSA
LONGEST_DRAFT = 64

_USUAL_SHARE = 0.15  # of an unknown target's step
_OVERHEAD = 1.3  # a small model takes longer than its size suggests

Draft = Model | MedusaFile
Source = Path | str  # a GGUF, or one of FILELESS


def require_length(draft_max: int | None) -> None:
    if draft_max is not None and draft_max not in range(LONGEST_DRAFT + 1):
        raise BadValue(f"draft_max is {draft_max!r}. Give a number from 0 to {LONGEST_DRAFT}.")


def load(path: Path, gpu_layers: int) -> Draft:
    """One with a trimmed head runs from a copy, so its own weights stay on disk."""
    if (file := GGUFFile(path)).architecture == MEDUSA:
        return MedusaFile(path)
    model = Model(path, gpu_layers=gpu_layers, vocab_only=HEAD_TOKENS in file.metadata)
    if not model.is_head:
        model.require_rollback()
    return model


def load_for(target: Model, source: Source, gpu_layers: int, threads: int) -> Draft | None:
    if source == LOOKUP:
        return None
    if source == SELF:
        return self_draft(target, gpu_layers, threads)
    draft = load(Path(source), gpu_layers)
    if kind_of(draft, target) == TRANSLATED:
        note(f"{draft.name} has another vocabulary, so its guesses are translated through text.")
    return draft


def kind_of(draft: Draft | None, target: Model) -> str:
    """Of a draft in a file, or of lookup."""
    if isinstance(draft, MedusaFile):
        return MEDUSA
    if not draft or draft.is_head:
        return EAGLE3 if draft else LOOKUP
    if not (draft.has_tokenizer and target.has_tokenizer):  # stand-ins, which are only timed
        return MODEL
    return TRANSLATED if is_foreign(target.vocabulary, draft.vocabulary) else MODEL


def drafter_for(
    target: Context | None, draft: Draft, size: int, threads: int, scratch: Path | None = None
) -> NeuralDrafter:
    """`scratch` takes any file that it needs, in place of the cache."""
    if isinstance(draft, MedusaFile) or draft.is_head:
        if not target:
            raise BadValue(
                f"{draft.name} reads the target's hidden states, which llama_cpp.Llama can't give "
                "it. Use distill.Llama(draft_model=...)."
            )
        if isinstance(draft, MedusaFile):
            return MedusaDrafter(MedusaHeads(draft, target.model, threads), target)
        return EagleDrafter(HeadContext(draft, target, threads), target)
    foreign = target and kind_of(draft, target.model) == TRANSLATED
    size = size * 3 // 2 if foreign else size  # it may need more tokens for the same text
    trimmed = HEAD_TOKENS in draft.file.metadata
    context = (
        TrimmedContext(draft, size, threads, scratch) if trimmed else Context(draft, size, threads)
    )
    if target and foreign:
        own = ModelDrafter(context, context.vocab_size)
        return ForeignDrafter(own, Spelling(target.model), Spelling(draft))
    return ModelDrafter(context, (target or context).vocab_size)


class Drafting:
    """Without a `draft` it has lookup alone. `target` may be None where it is not ours to see."""

    def __init__(
        self,
        target: Context | None,
        draft: Draft | None,
        size: int,
        threads: int,
        on_gpu: bool = False,
    ) -> None:
        model = drafter_for(target, draft, size, threads) if draft else None
        known = target or draft
        assert isinstance(known, Context | Model)
        lookup, share = LookupDrafter(known.vocab_size), _USUAL_SHARE
        if target and draft:
            share = _OVERHEAD * draft.step_bytes / target.model.step_bytes
        self.drafter: Drafter = model or lookup
        self.controller = Controller(lookup, model, Costs(share))
        on_cpu = ON_KERNEL if target and target.workspace else ON_CPU
        assumed = AssumedCosts(share, ON_GPU if on_gpu else on_cpu)
        self._untimed = partial(Controller, lookup, model, assumed, branches=False)

    def proposer(
        self, draft_max: int | None, *, branches: bool = True, timed: bool = True
    ) -> Proposer:
        """None leaves every choice to the controller.

        Logits can vary with a batch's shape. Without `timed`, shapes depend on the text alone.
        """
        require_length(draft_max)
        if draft_max is None:
            self.controller.branches = branches
            return self.controller if timed else self._untimed()
        return FixedLength(self.drafter, int(draft_max)) if draft_max else Proposer()
