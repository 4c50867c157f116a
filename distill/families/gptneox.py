"""GPT-NeoX, which Pythia is, has Falcon's block with biases. RoPE turns only part of each head."""

from typing import Any

from distill.families.falcon import grouped_rows
from distill.families.family import (
    GELUS,
    GGUF_COMMON,
    GGUF_NORMS,
    Capabilities,
    Config,
    Family,
    Stored,
    module,
    require_activation,
)
from distill.families.rope import ROTARY_SHARE, read_rope, write_rope
from distill.families.shape import Shape
from distill.util.errors import DistillError

_TRAITS: dict[str, Any] = {"gated": False, "layer_norm": True}
_PARALLEL = "use_parallel_residual"


def _read_config(config: Config) -> Shape:
    if not config.get("attention_bias", True) or config.get("tie_word_embeddings"):
        raise DistillError("llama.cpp can't run a GPT-NeoX without biases, or with a tied head.")
    require_activation(config.get("hidden_act", "gelu"), *GELUS)
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    older = {
        "rope_theta": config.get("rotary_emb_base"),
        ROTARY_SHARE: config.get("rotary_pct", 0.25),
    }
    return Shape(
        layers=config["num_hidden_layers"],
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        ffn=config["intermediate_size"],
        vocab=config["vocab_size"],
        context=config.get("max_position_embeddings", 2048),
        norm_eps=config.get("layer_norm_eps", 1e-5),
        tied=False,
        rope=read_rope(config | older, takes_partial=True),
        parallel=config.get(_PARALLEL, True),
        biased=("q", "k", "v", "o", "up", "down"),
        **_TRAITS,
    )


def _write_config(shape: Shape) -> Config:
    return {
        "architectures": ["GPTNeoXForCausalLM"],
        "model_type": "gpt_neox",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.ffn,
        "vocab_size": shape.vocab,
        "max_position_embeddings": shape.context,
        "layer_norm_eps": shape.norm_eps,
        "tie_word_embeddings": False,
        "rotary_emb_base": shape.rope["rope_theta"],
        "rotary_pct": shape.rope.get(ROTARY_SHARE, 1.0),
        _PARALLEL: shape.parallel,
        **write_rope(shape.rope),
    }


def _hf_modules(shape: Shape) -> list[Stored]:
    block = "gpt_neox.layers.{}."
    return [
        module("gpt_neox.embed_in", "embed"),
        module("gpt_neox.final_layer_norm", "norm"),
        module("embed_out", "head"),
        module(block + "input_layernorm", "attn_norm"),
        module(block + "post_attention_layernorm", "ffn_norm"),
        module(block + "attention.query_key_value", "q", "k", "v", order=grouped_rows(shape)),
        module(block + "attention.dense", "o"),
        module(block + "mlp.dense_h_to_4h", "up"),
        module(block + "mlp.dense_4h_to_h", "down"),
    ]


_GGUF_MODULES = [*GGUF_COMMON, *GGUF_NORMS, module("blk.{}.attn_qkv", "q", "k", "v")]

GPTNEOX = Family(
    name="gptneox",
    model_types=("gpt_neox",),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=_hf_modules,
    gguf_modules=lambda shape: _GGUF_MODULES,
    capabilities=Capabilities(trimmable=True, shareable=True),
    traits=_TRAITS,
    read_keys=lambda keys: {"parallel": keys[_PARALLEL]},
    write_keys=lambda shape: {_PARALLEL: shape.parallel},
)
