"""Turns the arguments of `Llama` into a checked target and a loaded draft."""

import os
import warnings
from pathlib import Path
from typing import Any

from distill.dropin.gguf_draft import GGUFDraft, StockDrafting
from distill.engine.compatibility import require_compatible
from distill.engine.drafting import Drafting, Speculating
from distill.engine.drafts import AUTO, LOOKUP, MTP, SELF, DraftSource
from distill.eval.choosing import chosen_draft
from distill.llamacpp import Layout, Model, Slot, place
from distill.llamacpp.contexts.layout import KEPT_STATES, MOST_BRANCHES, WIDEST
from distill.llamacpp.devices.gpus import has_gpu
from distill.llamacpp.devices.placement import gpu_layers_for
from distill.llamacpp.stock import LlamaDraftModel, StockLlama
from distill.util.errors import BadValue, DistillError, as_bad_value
from distill.util.machine import cores

DraftModel = str | os.PathLike[str] | StockLlama | LlamaDraftModel | None


def tuned(options: dict[str, Any], drafted: bool) -> dict[str, Any]:
    """Gives the stock arguments that we set differently."""
    threads = options.get("n_threads") or cores()
    changed = {"n_threads": threads, "n_threads_batch": options.get("n_threads_batch") or threads}
    if drafted:  # llama.cpp aborts if a batch is smaller than the number of branches
        sizes = [name for name in ("n_ctx", "n_batch", "n_ubatch") if options.get(name)]
        changed |= {name: max(options[name], MOST_BRANCHES) for name in sizes}
    return changed


def layout_for(options: dict[str, Any], drafted: bool) -> Layout:
    return Layout(
        speculates=drafted,
        stretches=True,
        windowed=not options.get("swa_full"),
        shows_layers=drafted,
        kept_states=KEPT_STATES,
        ranked_rows=WIDEST,  # It may be given a draft later.
        one_head=True,
    )


def open_target(path: Path, options: dict[str, Any], *, drafted: bool) -> Model | None:
    """Gives the target's vocabulary, or None if it will generate nothing."""
    if not path.is_file():
        raise BadValue(f"there is no file at {path}. Give the path of a GGUF.")
    try:
        gpu_layers_for("auto", options.get("n_gpu_layers", 0))
    except DistillError as error:  # the stock class goes on, and programs rely on that
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
    for mode in ("embedding", "vocab_only"):
        if options.get(mode):
            if drafted:
                raise BadValue(f"a draft can't be used with {mode}=True. Leave one of them out.")
            return None
    with as_bad_value():
        model = Model(path, vocab_only=True)
        if drafted or model.is_head:
            model.require_causal()
    return model


def resolved(
    draft: DraftModel, target: Path, threads: int, offloaded: int, draft_gpu_layers: int | None
) -> DraftModel:
    """Turns "auto" and "mtp" into the draft that they stand for."""
    if not isinstance(draft, str) or draft not in (AUTO, MTP):
        return draft
    with as_bad_value():
        layers = offloaded if has_gpu() else 0
        placement = place("auto" if layers else "cpu", threads, layers, draft_gpu_layers)
        return chosen_draft(draft, target, target, placement, None)


def drafting_for(
    llama: StockLlama, target: Slot, draft: DraftModel, gpu_layers: int | None
) -> Drafting:
    offloaded = llama.model_params.n_gpu_layers
    path = Path(llama.model_path)
    draft = resolved(draft, path, llama.n_threads_batch, offloaded, gpu_layers)
    if isinstance(draft, StockLlama | GGUFDraft):
        if gpu_layers is None and has_gpu():
            own = draft if isinstance(draft, GGUFDraft) else draft.model_params
            gpu_layers = own.n_gpu_layers
        draft = draft.model_path  # loaded again, so that its owner can go on using or close it
    if draft is None:
        return Drafting()
    if isinstance(draft, LlamaDraftModel):
        return StockDrafting(draft)
    if not isinstance(draft, str | os.PathLike):
        raise BadValue(
            f'draft_model is {draft!r}. Give a path, a Llama, "{AUTO}", "{MTP}", "{LOOKUP}" or '
            f'"{SELF}".'
        )
    with as_bad_value():
        name = draft if isinstance(draft, str) else Path(draft)  # a path is never a keyword
        require_compatible(llama.model_path, target.model.vocabulary, name)
        layers = gpu_layers_for("auto" if offloaded else "cpu", gpu_layers if name != LOOKUP else 0)
        model = DraftSource.of(name, path, layers).load_for(target.model, llama.n_threads_batch)
        return Speculating.of(model, [target], llama.n_threads_batch)
