"""A draft, loaded and ready to propose in any mode."""

from functools import partial
from pathlib import Path

from distill.cost import AssumedCosts, Costs
from distill.errors import BadValue
from distill.eval.drafters import Drafter
from distill.eval.drafters.lookup import LookupDrafter
from distill.eval.drafters.model import ModelDrafter
from distill.eval.proposers import Proposer
from distill.eval.proposers.controller import Controller
from distill.eval.proposers.fixed import FixedLength
from distill.llamacpp import Context, Model

LOOKUP = "lookup"
LONGEST_DRAFT = 64

_USUAL_SHARE = 0.15  # of an unknown target's step
_OVERHEAD = 1.3  # a small model takes longer than its size suggests


def require_length(draft_max: int | None) -> None:
    if draft_max is not None and draft_max not in range(LONGEST_DRAFT + 1):
        raise BadValue(f"draft_max is {draft_max!r}. Give a number from 0 to {LONGEST_DRAFT}.")


def load(path: Path, gpu_layers: int) -> Model:
    model = Model(path, gpu_layers=gpu_layers)
    model.require_rollback()
    return model


class Drafting:
    """Without a `draft` it has lookup alone. `target` may be None where it is not ours to see."""

    def __init__(
        self,
        target: Model | None,
        draft: Model | None,
        size: int,
        threads: int,
        on_gpu: bool = False,
    ) -> None:
        known = target or draft
        assert known
        lookup, share = LookupDrafter(known.vocab_size), _USUAL_SHARE
        model = ModelDrafter(Context(draft, size, threads), known.vocab_size) if draft else None
        if target and draft:
            share = _OVERHEAD * draft.file_size / target.file_size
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
