"""This family covers Llama, Mistral and SmolLM2. Most other families reuse its pieces."""

import numpy as np

from distill.families.family import (
    GGUF_COMMON,
    GGUF_NORMS,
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

_MISTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}

HF_MODULES = [
    module("model.embed_tokens", "embed"),
    module("model.norm", "norm"),
    module("lm_head", "head"),
    module("model.layers.{}.input_layernorm", "attn_norm"),
    module("model.layers.{}.post_attention_layernorm", "ffn_norm"),
    *(module(f"model.layers.{{}}.self_attn.{name}_proj", name) for name in "qkvo"),
    *(module(f"model.layers.{{}}.mlp.{name}_proj", name) for name in ("gate", "up", "down")),
]


def read_config(config: Config, *, takes_llama3: bool = True) -> Shape:
    require_activation(config.get("hidden_act", "silu"), "silu", "swish")
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    attention_biases = tuple("qkvo") if config.get("attention_bias") else ()
    return Shape(
        layers=config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or hidden // heads,
        ffn=config["intermediate_size"],
        vocab=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied=config.get("tie_word_embeddings", False),
        rope=read_rope(config, takes_llama3=takes_llama3),
        biased=attention_biases + (("gate", "up", "down") if config.get("mlp_bias") else ()),
    )


def require_no_window(window: int | None, shape: Shape) -> None:
    """A window that holds the whole context changes nothing."""
    if window and window < shape.context:
        raise DistillError(
            f"it attends to only the last {window} tokens, and llama.cpp has no sliding window for "
            f"its architecture. The two agree up to that length: set max_position_embeddings to "
            f"{window} in its config.json, or give a GGUF of it, and use no longer a context."
        )


def _read_llama_or_mistral(config: Config) -> Shape:
    if config.get("model_type") != "mistral":
        return read_config(config)
    shape = read_config(config := _MISTRAL_DEFAULTS | config)
    require_no_window(config["sliding_window"], shape)
    return shape


def write_config(shape: Shape, model_type: str) -> Config:
    return {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.ffn,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": shape.norm_eps,
        "tie_word_embeddings": shape.tied,
        "attention_bias": "o" in shape.biased,
        "mlp_bias": "down" in shape.biased,
        **write_rope(shape.rope),
    }


def _interleaved(heads: int, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head; transformers pairs its two halves."""
    return np.arange(heads * head_size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def gguf_modules(shape: Shape) -> list[Stored]:
    return [
        *GGUF_COMMON,
        *GGUF_NORMS,
        module("blk.{}.attn_q", "q", order=_interleaved(shape.heads, shape.head_size)),
        module("blk.{}.attn_k", "k", order=_interleaved(shape.kv_heads, shape.head_size)),
        module("blk.{}.attn_v", "v"),
    ]


LLAMA = Family(
    name="llama",
    model_types=("llama", "mistral"),
    read_config=_read_llama_or_mistral,
    write_config=lambda shape: write_config(shape, "llama"),
    hf_modules=lambda shape: HF_MODULES,
    gguf_modules=gguf_modules,
    capabilities=Capabilities(trimmable=True, shareable=True),
    free_heads=True,
)
