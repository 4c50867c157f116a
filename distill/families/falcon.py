"""Falcon runs attention and the FFN in parallel, behind one norm (7B) or two (40B, 180B)."""

from typing import Any

import numpy as np

from distill.families.family import (
    GELUS,
    GGUF_COMMON,
    Capabilities,
    Config,
    Family,
    Stored,
    module,
    require_activation,
)
from distill.families.rope import read_rope, write_rope
from distill.families.shape import Shape
from distill.util.errors import DistillError

_TRAITS: dict[str, Any] = {"gated": False, "layer_norm": True, "parallel": True}


def _read_config(config: Config) -> Shape:
    if config.get("alibi") or config.get("bias") or not config.get("parallel_attn", True):
        raise DistillError("llama.cpp can't run a Falcon with ALiBi, biases or serial blocks.")
    require_activation(config.get("activation", "gelu"), *GELUS)
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    if new_layout := config.get("new_decoder_architecture", False):
        kv_heads = config.get("num_kv_heads") or heads
    else:
        kv_heads = 1 if config.get("multi_query", True) else heads
    return Shape(
        layers=config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=hidden // heads,
        ffn=config.get("ffn_hidden_size") or 4 * hidden,
        vocab=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        tied=config.get("tie_word_embeddings", True),
        rope=read_rope(config),
        shared_norm=not new_layout or config.get("num_ln_in_parallel_attn") == 1,
        **_TRAITS,
    )


def _write_config(shape: Shape) -> Config:
    return {
        "architectures": ["FalconForCausalLM"],
        "model_type": "falcon",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_kv_heads": shape.kv_heads,
        "ffn_hidden_size": shape.ffn,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.context,
        "layer_norm_epsilon": shape.norm_eps,
        "tie_word_embeddings": shape.tied,
        "new_decoder_architecture": not (shape.shared_norm and shape.kv_heads == 1),
        "num_ln_in_parallel_attn": 1 if shape.shared_norm else 2,
        "multi_query": True,
        "parallel_attn": True,
        "alibi": False,
        "bias": False,
        **write_rope(shape.rope),
    }


def grouped_rows(shape: Shape) -> np.ndarray:
    """transformers keeps each KV head's queries, key and value together."""
    rows = np.arange((shape.heads + 2 * shape.kv_heads) * shape.head_size)
    ends = np.array([shape.heads, shape.heads + shape.kv_heads]) * shape.head_size
    return np.hstack([part.reshape(shape.kv_heads, -1) for part in np.split(rows, ends)]).ravel()


def _hf_modules(shape: Shape) -> list[Stored]:
    block = "transformer.h.{}."
    return [
        module("transformer.word_embeddings", "embed"),
        module("transformer.ln_f", "norm"),
        module("lm_head", "head"),
        module(block + ("input_layernorm" if shape.shared_norm else "ln_attn"), "attn_norm"),
        module(block + "ln_mlp", "ffn_norm"),
        module(block + "self_attention.query_key_value", "q", "k", "v", order=grouped_rows(shape)),
        module(block + "self_attention.dense", "o"),
        module(block + "mlp.dense_h_to_4h", "up"),
        module(block + "mlp.dense_4h_to_h", "down"),
    ]


def _gguf_modules(shape: Shape) -> list[Stored]:
    return [
        *GGUF_COMMON,
        module("blk.{}.attn_norm" if shape.shared_norm else "blk.{}.attn_norm_2", "attn_norm"),
        module("blk.{}.attn_norm", "ffn_norm"),
        module("blk.{}.attn_qkv", "q", "k", "v"),
    ]


FALCON = Family(
    name="falcon",
    model_types=("falcon",),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=_hf_modules,
    gguf_modules=_gguf_modules,
    capabilities=Capabilities(trimmable=True),
    traits=_TRAITS,
)
