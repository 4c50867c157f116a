"""GPT-2 has learned positions, biases everywhere, and matrices that are stored as [in, out]."""

from typing import Any

from distill.families.family import (
    GELUS,
    GGUF_COMMON,
    GGUF_NORMS,
    Capabilities,
    Config,
    Family,
    module,
    require_activation,
)
from distill.families.shape import Shape
from distill.util.errors import DistillError

_TRAITS: dict[str, Any] = {"gated": False, "layer_norm": True, "rope": {}}

_HF_MODULES = [
    module("transformer.wte", "embed"),
    module("transformer.wpe", "positions"),
    module("transformer.ln_f", "norm"),
    module("lm_head", "head"),
    module("transformer.h.{}.ln_1", "attn_norm"),
    module("transformer.h.{}.ln_2", "ffn_norm"),
    module("transformer.h.{}.attn.c_attn", "q", "k", "v", transposed=True),
    module("transformer.h.{}.attn.c_proj", "o", transposed=True),
    module("transformer.h.{}.mlp.c_fc", "up", transposed=True),
    module("transformer.h.{}.mlp.c_proj", "down", transposed=True),
]
_GGUF_MODULES = [*GGUF_COMMON, *GGUF_NORMS, module("blk.{}.attn_qkv", "q", "k", "v")]


def _read_config(config: Config) -> Shape:
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        raise DistillError("llama.cpp can't run a GPT-2 with unusual attention scaling.")
    require_activation(config.get("activation_function", "gelu_new"), *GELUS)
    hidden = config["n_embd"]
    heads = config["n_head"]
    return Shape(
        layers=config["n_layer"],
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        ffn=config.get("n_inner") or 4 * hidden,
        vocab=config["vocab_size"],
        context=config.get("n_positions", 1024),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        tied=config.get("tie_word_embeddings", True),
        biased=("q", "k", "v", "o", "up", "down"),
        **_TRAITS,
    )


def _write_config(shape: Shape) -> Config:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": shape.layers,
        "n_embd": shape.hidden,
        "n_head": shape.heads,
        "n_inner": shape.ffn,
        "vocab_size": shape.vocab,
        "n_positions": shape.context,
        "n_ctx": shape.context,
        "layer_norm_epsilon": shape.norm_eps,
        "tie_word_embeddings": shape.tied,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    }


GPT2 = Family(
    name="gpt2",
    model_types=("gpt2",),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: _HF_MODULES,
    gguf_modules=lambda shape: _GGUF_MODULES,
    capabilities=Capabilities(trimmable=True, shareable=True),
    traits=_TRAITS,
)
