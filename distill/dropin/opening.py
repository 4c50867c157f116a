"""Opens a `Llama` with the options that commands take."""

from pathlib import Path

from distill.decode.drafters.lookup import histories
from distill.decode.proposers import require_length
from distill.dropin.llama import Llama
from distill.dropin.prefixes import Prefixes
from distill.eval.choosing import chosen_draft
from distill.export.cached import as_gguf
from distill.formats.gguf_file import gguf_bytes
from distill.formats.rundir import run_draft, stored_run
from distill.llamacpp import Placement, kernel
from distill.llamacpp.library import last_error
from distill.methods import require_readable
from distill.methods.drafting import draft_bytes, draft_source, is_fileless
from distill.models.locating import locate
from distill.util.errors import DistillError
from distill.util.machine import free_memory
from distill.util.progress import note

_MOST_HISTORY = 1 << 20


def open_llama(
    target: str | Path,
    draft: str | Path | None,
    draft_max: int | None,
    placement: Placement,
    context: int,
    thinking: bool | None = None,
    history: int = 0,
    cached_bytes: int = 0,
) -> Llama:
    """N-grams are also looked for in the last `history` tokens of earlier answers."""
    require_length(draft_max)
    if not 0 <= history <= _MOST_HISTORY:
        raise DistillError(f"--history is {history}. Give a number from 0 to {_MOST_HISTORY}.")
    if not 32 <= context <= 1 << 22:
        raise DistillError(f"--context is {context}. Give a number from 32 to {1 << 22}.")
    if draft is not None and not is_fileless(draft):  # before any weights are fetched
        require_readable(run_draft(draft), locate(target, weights=False))
    path = as_gguf(target)
    if draft is not None:
        draft = chosen_draft(draft, target, path, placement, thinking)
        _note_other_mode(draft, thinking)
    drafts = [draft_source(draft, path)] if draft is not None and placement.automatic else []
    offload = placement.offload(path, context, draft_bytes(path, drafts))
    layers = offload.layers
    on_kernel = bool(kernel.in_use()) and not layers
    try:
        llama = Llama(
            path,
            draft_model=draft,
            draft_max=draft_max,
            draft_gpu_layers=placement.draft_gpu_layers,
            n_gpu_layers=layers,
            n_cpu_moe=offload.cpu_moe,
            type_k=offload.ggml_cache_type,
            type_v=offload.ggml_cache_type,
            n_ctx=context,
            n_threads=placement.threads,
            flash_attn=bool(layers or kernel.in_use() or offload.quantises_cache),
            offload_kqv=layers != 0,
            op_offload=placement.device != "cpu",
            use_mmap=on_kernel or gguf_bytes(path) > free_memory(),
            verbose=False,
        )
    except ValueError as error:
        if isinstance(error, DistillError | UnicodeError):
            raise
        raise DistillError(
            f"llama.cpp can't open {target}: {last_error()}. Lower --context or --gpu-layers, "
            "or try another --cache-type."
        ) from None
    llama._prefixes = Prefixes(cached_bytes)
    llama._history_of = histories(history) if history else None
    return llama


def _note_other_mode(draft: str | Path, thinking: bool | None) -> None:
    state = stored_run(Path(draft).expanduser()) if run_draft(draft) != draft else None
    if state and (made := state.settings.thinking) not in (None, thinking):
        flag = "--thinking" if made else "--no-thinking"
        note(f"{draft} was made with {flag}, and guesses best if it is served with that too.")
