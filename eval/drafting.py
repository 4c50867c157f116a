"""A draft, loaded and ready to propose in any mode."""

from functools import partial
from pathlib import Path

from distill.cost import AssumedCosts, Costs
from distill.errors import BadValue
from distill.eval.drafters import Drafter, NeuralDrafter
from distill.eval.drafters.eagle import EagleDrafter
from distill.eval.drafters.lookup import LookupDrafter
from distill.eval.drafters.model import ModelDrafter
from distill.eval.proposers import Proposer
from distill.eval.proposers.controller import Controller
from distill.eval.proposers.fixed import FixedLength
from distill.gguf_file import GGUFFile
from distill.llamacpp import HEAD_TOKENS, Context, HeadContext, Model, TrimmedContext

LOOKUP = "lookup"
LONGEST_DRAFT = 64

_USUAL_SHARE = 0.15  # of an unknown target's step
_OVERHEAD = 1.3  # a small model takes longer than its size suggests


def require_length(draft_max: int | None) -> None:
    if draft_max is not None and draft_max not in range(LONGEST_DRAFT + 1):
        raise BadValue(f"draft_max is {draft_max!r}. Give a number from 0 to {LONGEST_DRAFT}.")


def load(path: Path, gpu_layers: int) -> Model:
    """A draft. One with a trimmed head runs from a copy, so its own weights stay on disk."""
    model = Model(path, gpu_layers=gpu_layers, vocab_only=HEAD_TOKENS in GGUFFile(path).metadata)
    if not model.is_head:
        model.require_rollback()
    return model


def drafter_for(
    target: Context | None, draft: Model, size: int, threads: int, scratch: Path | None = None
) -> NeuralDrafter:
    """`scratch` takes any file that it needs, in place of the cache."""
    if draft.is_head:
        if not target:
            raise BadValue(
                f"{draft.name} is an EAGLE-3 head, and llama_cpp.Llama can't give it the target's "
                "hidden states. Use distill.Llama(draft_model=...)."
            )
        return EagleDrafter(HeadContext(draft, target, threads), target)
    trimmed = HEAD_TOKENS in draft.file.metadata
    context = (
        TrimmedContext(draft, size, threads, scratch) if trimmed else Context(draft, size, threads)
    )
    return ModelDrafter(context, (target or context).vocab_size)


class Drafting:
    """Without a `draft` it has lookup alone. `target` may be None where it is not ours to see."""

    def __init__(
        self,
        target: Context | None,
        draft: Model | None,
        size: int,
        threads: int,
        on_gpu: bool = False,
    ) -> None:
        known = target or draft
        assert known
        lookup, share = LookupDrafter(known.vocab_size), _USUAL_SHARE
        model = drafter_for(target, draft, size, threads) if draft else None
        if target and draft:
            share = _OVERHEAD * draft.step_bytes / target.model.step_bytes
        self.drafter: Drafter = model or lookup
        self.controller = Controller(lookup, model, Costs(share))
        assumed = AssumedCosts(share, on_gpu)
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
