"""Opens a `Llama` with the options that commands take."""

from datetime import datetime
from pathlib import Path

from distill.decode.proposers import require_length
from distill.dropin.llama import Llama
from distill.export.cached import as_gguf
from distill.llamacpp import Placement, kernel
from distill.llamacpp.template import Template
from distill.util.errors import DistillError


def open_llama(
    target: str | Path,
    draft: str | Path | None,
    draft_max: int | None,
    placement: Placement,
    context: int,
    seed: int | None = None,
) -> Llama:
    require_length(draft_max)
    if not 32 <= context <= 1 << 22:
        raise DistillError(f"--context is {context}. Give a number from 32 to {1 << 22}.")
    layers = placement.gpu_layers
    path = as_gguf(target)
    try:
        llama = Llama(
            path,
            draft_model=draft,
            draft_max=draft_max,
            draft_gpu_layers=placement.draft_gpu_layers,
            n_gpu_layers=layers,
            n_ctx=context,
            n_threads=placement.threads,
            seed=seed,
            flash_attn=layers != 0 or bool(kernel.in_use()),
            offload_kqv=layers != 0,
            op_offload=placement.device != "cpu",
            verbose=False,
        )
    except ValueError as error:
        if isinstance(error, DistillError | UnicodeError):
            raise
        raise DistillError(
            f"llama.cpp can't load {target}: {error}. Lower --context or --gpu-layers."
        ) from None
    if not llama._lent:
        raise DistillError(f"{target} can't take back tokens. Use a plain attention model.")
    model = llama._lent.model
    template = Template(model, clock=datetime.now)
    llama._format_chats(template.render, model.text([model.bos]), model.text([model.eos]))
    return llama
