"""Every head that llama.cpp runs has a context beside its target's, and is fed hidden states."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import llama_cpp
from gguf import GGMLQuantizationType

from distill.families.shape import DRAFT_IDS
from distill.llamacpp.contexts.context import Context
from distill.llamacpp.contexts.draft import DraftSlot, open_draft
from distill.llamacpp.model import Model

ROWS = 4  # A head reads all that a step accepted.

# An assistant reads the target's very cache, so its own context must be laid out alike.
_LAYOUT = ("n_ctx", "n_seq_max", "swa_full", "kv_unified")
_ATTENTION = ("flash_attn_type", "type_k", "type_v", "offload_kqv", "op_offload")


class BlockVariant(NamedTuple):
    is_dspark: bool
    is_lilicorr: bool
    candidates: int  # for each place, in a draft that selects among them


def open_head(
    head: Model,
    target: Context,
    threads: int,
    layers: Sequence[int],
    *,
    size: int | None = None,
    rows: int = ROWS,
    only_best: bool = True,
    multi_token: bool = False,
    shares_cache: bool = False,
    apart: bool = False,
    scores: bool = True,
) -> list[DraftSlot]:
    """Opens a slot for each of the target's, which from now on gives its states at `layers`."""

    def adjust(context: Context) -> None:
        for name in _ATTENTION * multi_token + _LAYOUT * shares_cache:
            setattr(context.params, name, getattr(target.params, name))
        if multi_token:
            context.params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP

    slots = open_draft(
        head,
        size or target.cells,
        threads,
        target.layout.slots,
        rows=rows,
        only_best=only_best,
        apart=apart,
        scores=scores,
        other=target,
        adjust=adjust,
    )
    llama_cpp.llama_set_embeddings_nextn(slots[0].slot.context.handle, True, True)
    target.taps.watch(layers)
    return slots


def block_variant(head: Model) -> BlockVariant:
    variant = llama_cpp.llama_model_dflash_variant(head.handle)
    return BlockVariant(
        variant == llama_cpp.LLAMA_DFLASH_VARIANT_DSPARK,
        variant == llama_cpp.LLAMA_DFLASH_VARIANT_LILICORR,
        llama_cpp.llama_model_dflash_selector_top_k(head.handle),
    )


def set_up_blocks(context: Context, *, causal: bool, selects: bool) -> None:
    """A draft that selects gives its candidates as states, in rows that have no logits."""
    llama_cpp.llama_set_embeddings_nextn(context.handle, True, not selects)
    llama_cpp.llama_set_causal_attn(context.handle, causal)


def weights_of(target: Context) -> Model:
    """Gives the model that a context runs, even if someone else loaded it."""
    model = copy(target.model)
    model.owner = target.model
    model.handle = llama_cpp.llama_get_model(target.handle)
    model.store = target.workspace.store if target.workspace else None
    model.shares_weights = True
    return model


def has_valid_tables(head: Model, target: Model) -> bool:
    """Says whether each of its tokens has rows, in its own tables or the target's."""
    tensors = head.file.tensors
    ids = tensors.get(DRAFT_IDS)
    table = tensors.get("token_embd.weight")
    return not (
        (table.dims[0] if table else target.vocab_size) < head.vocab_size
        or ("output.weight" not in tensors and (ids or head.vocab_size != target.vocab_size))
        or (ids and ids.type != GGMLQuantizationType.I64)
        or (ids and ids.data.view("<u8").max() >= head.vocab_size)
    )
