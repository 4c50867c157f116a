"""Gives each sequence a proposer, from a draft that has a slot beside each of the target's."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from distill.decode.cost import ON_CPU, ON_GPU, ON_KERNEL, AssumedCosts, Costs, Routing, step_work
from distill.decode.drafters import Drafter
from distill.decode.drafters.foreign import ForeignDrafter
from distill.decode.drafters.lookup import History, LookupDrafter
from distill.decode.drafters.model import ModelDrafter
from distill.decode.drafters.predicted import Prediction
from distill.decode.drafters.trimmed import is_trimmed, open_trimmed
from distill.decode.proposers import Proposer, require_length
from distill.decode.proposers.adaptive import Adaptive, Untimed
from distill.decode.proposers.controller import Controller
from distill.decode.proposers.fixed import FixedLength
from distill.decode.proposers.shapes import OneShape, Shapes
from distill.engine.drafts import TRANSLATED, kind_of
from distill.engine.request import Request
from distill.engine.widths import kept_shapes, setting_of, widest_of
from distill.llamacpp import Model, Slot
from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.draft import DraftSlot, open_draft
from distill.llamacpp.vocabulary.token_bytes import TokenBytes
from distill.methods import head_of
from distill.methods.head import Draft

_OVERHEAD = 1.3  # A small model takes longer than its size suggests.


class Drafting:
    """This one drafts nothing."""

    name = "none"

    def __init__(self, controller: Controller | None = None) -> None:
        self.controller = controller or Controller(partial(Costs, 1))

    def proposer(self, slot: Slot, request: Request, history: History | None) -> Proposer:
        return Proposer()

    def forget(self, slot: Slot, kept: list[int]) -> None:
        """Leaves this slot's draft no more of an earlier text than these tokens."""


class Speculating(Drafting):
    """Has n-grams, and any `models`, one for each slot. `untimed` serves a seeded request."""

    needs_prediction = False  # It drafts only for a request that has one.

    def __init__(
        self, controller: Controller, models: Sequence[Drafter], untimed: Callable[[], Controller]
    ) -> None:
        super().__init__(controller)
        self.models = models
        self._untimed = untimed

    @classmethod
    def of(cls, draft: Draft | None, targets: list[Slot], threads: int) -> "Speculating":
        context = targets[0].context
        on_gpu = bool(context.model.gpu_layers)
        share = _share(draft, context.model) if draft else 1
        routing = Routing.of(context.model.file)
        controller = Controller(
            partial(Costs, share, routing=routing),
            trees=bool(context.branches.ids) and not on_gpu,  # There each tree is another shape.
            even=context.model.is_recurrent,
            shapes=_shapes(context, draft) if on_gpu else None,
        )
        dense = ON_GPU if on_gpu else ON_KERNEL if context.workspace else ON_CPU
        usual = AssumedCosts(share, routing.priced(dense))
        one_width = (lambda _: OneShape()) if on_gpu else None
        untimed = partial(Controller, lambda _: usual, shapes=one_width)
        return cls(controller, drafters_for(draft, targets, threads) if draft else [], untimed)

    def proposer(self, slot: Slot, request: Request, history: History | None) -> Proposer:
        """Logits can vary with a batch's shape, so a seed has no branches and no timed choices."""
        require_length(request.draft_max)
        lookup = LookupDrafter(slot.vocab_size)
        model = self.models[slot.number] if self.models else None
        given = request.prediction
        prediction = Prediction(given, len(request.prompt)) if given else None
        if request.draft_max == 0 or (self.needs_prediction and not prediction):
            return Proposer()
        if request.draft_max is not None:
            return FixedLength(model or lookup, int(request.draft_max), prediction)
        if request.is_seeded and not request.sampler.greedy:
            return Untimed(self._untimed(), lookup, model, None, False, prediction)
        return Adaptive(self.controller, lookup, model, history, not request.is_seeded, prediction)

    def forget(self, slot: Slot, kept: list[int]) -> None:
        if self.models:
            self.models[slot.number].align(kept, 0)


def drafters_for(
    draft: Draft, targets: list[Slot], threads: int, scratch: Path | None = None
) -> list[Drafter]:
    """Any file that they need goes in `scratch`, or else in the cache."""
    if head := head_of(draft.file):
        return head.drafters(draft, targets, threads)
    assert isinstance(draft, Model)
    target = targets[0].context
    if kind_of(draft, target.model) != TRANSLATED:
        slots = open_model(draft, target.cells, threads, len(targets), scratch)
        return [ModelDrafter(slot, target.model.vocab_size) for slot in slots]
    # It may need more tokens for the same text, and translating reads unlikely tokens too.
    size = target.cells * 3 // 2
    slots = open_model(draft, size, threads, len(targets), scratch, only_best=False)
    spellings = TokenBytes(target.model), TokenBytes(draft)
    return [ForeignDrafter(ModelDrafter(slot, slot.vocab_size), *spellings) for slot in slots]


def open_model(
    draft: Model,
    size: int,
    threads: int,
    count: int = 1,
    scratch: Path | None = None,
    *,
    only_best: bool = True,
) -> list[DraftSlot]:
    if is_trimmed(draft.file, draft.gpu_layers):
        return open_trimmed(draft, size, threads, count, scratch)
    return open_draft(draft, size, threads, count, only_best=only_best)


def _shapes(target: Context, draft: Draft | None) -> Callable[[int], Shapes]:
    return partial(kept_shapes, setting_of(target.model, draft), widest_of(target))


def _share(draft: Draft, target: Model) -> float:
    """Makes a first guess at what a guess costs, in target steps."""
    on_gpu = bool(target.gpu_layers)
    layers = 1 if head_of(draft.file) or not isinstance(draft, Model) else draft.file.depth
    own = step_work(_OVERHEAD * draft.step_bytes, layers, on_gpu)
    return own / step_work(target.step_bytes, target.file.depth, on_gpu)
