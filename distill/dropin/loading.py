"""From the arguments of `Llama` to a checked target and a loaded draft."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distill.dropin.gguf_draft import GGUFDraft
from distill.errors import BadValue, DistillError
from distill.eval.drafting import LOOKUP, Drafting, load
from distill.llamacpp import Context, Model, gpu_layers_for
from distill.llamacpp.stock import LlamaDraftModel, StockLlama
from distill.models import as_gguf, require_compatible

DraftModel = str | os.PathLike[str] | StockLlama | LlamaDraftModel | None


def open_target(path: Path, options: dict[str, Any], *, drafted: bool) -> Model | None:
    """The target's vocabulary, or None if it will generate nothing."""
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
    with _as_bad_value():
        model = Model(path, vocab_only=True)
        if drafted:
            model.require_rollback()
    return model


def drafting_for(
    llama: StockLlama, target: Context, draft: DraftModel, gpu_layers: int | None
) -> Drafting | None:
    """None where there is no draft, or it is someone else's `LlamaDraftModel`."""
    offloaded = (draft if isinstance(draft, StockLlama) else llama).model_params.n_gpu_layers
    if isinstance(draft, StockLlama | GGUFDraft):
        draft = draft.model_path  # loaded again, so that its owner can go on using or close it
    if draft is None or isinstance(draft, LlamaDraftModel):
        return None
    if not isinstance(draft, str | os.PathLike):
        raise BadValue(f'draft_model is {draft!r}. Give a path, a Llama or "{LOOKUP}".')
    with _as_bad_value():
        model = None
        if draft != LOOKUP:
            name = os.fspath(draft)
            require_compatible(llama.model_path, target.model.vocabulary, name)
            model = load(as_gguf(name), gpu_layers_for("auto" if offloaded else "cpu", gpu_layers))
        on_gpu = gpu_layers_for("auto", None) and llama.model_params.n_gpu_layers
        return Drafting(target.model, model, target.size, llama.n_threads_batch, bool(on_gpu))


@contextmanager
def _as_bad_value() -> Iterator[None]:
    try:
        yield
    except DistillError as error:
        raise BadValue(error) from None
