"""Gemma 3 has norms on both sides of attention and the FFN, and mostly local attention.

Of a model that also sees, only the language model is read.
"""

from dataclasses import replace

from distill.families import llama
from distill.families.family import GELUS, Capabilities, Config, Family, Stored, module, scaled
from distill.families.qwen3 import QWEN3
from distill.families.rope import read_rope
from distill.families.shape import MOST_LAYERS, Shape
from distill.util.errors import DistillError, Unsupported

_QUERY = "query_pre_attn_scalar"
_LARGEST_DEPTH = 62  # llama.cpp knows the 27B, which scales its queries otherwise, by this.
_TRAITS: Config = {"qk_norm": True, "post_norms": True, "gelu_gate": True}
# Published configs leave out whatever has transformers' default value.
_DEFAULTS: Config = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "hidden_activation": "gelu_pytorch_tanh",
    _QUERY: 256,
}
_UNSUPPORTED = (
    *("final_logit_softcapping", "attn_logit_softcapping"),
    *("attention_bias", "use_bidirectional_attention"),
)


def _read_config(config: Config) -> Shape:
    config = _DEFAULTS | config.get("text_config", config)
    if any(map(config.get, _UNSUPPORTED)) or config["hidden_activation"] not in GELUS:
        raise Unsupported("Gemma 3 with soft caps, biases or another activation can't be read.")
    ropes = config.get("rope_parameters") or {}
    local = {
        "rope_theta": config["rope_local_base_freq"],
        "rope_parameters": ropes.get("sliding_attention"),
    }
    # Unlike the other families, it lays `rope_scaling` over `rope_parameters`.
    rope = (ropes.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    plain = {"hidden_act": "silu", "rope_scaling": None, "rope_parameters": rope}
    listed = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    pattern = listed or config["sliding_window_pattern"]
    shape = replace(
        llama.read_config(config | plain, takes_llama3=False),
        global_pattern=_pattern(pattern, config["num_hidden_layers"]),
        local_rope=read_rope(local),
        window=config["sliding_window"],
        multipliers={_QUERY: config[_QUERY]},
        **_TRAITS,
    )
    if shape.local_rope["rope_type"] != "default" or "attention_factor" in shape.rope:
        raise DistillError(
            "llama.cpp can't scale the RoPE of Gemma 3's local layers, or keep YaRN's attention "
            "factor from them. If it may run without, take that out of its config.json."
        )
    return shape


def _pattern(is_local: list[bool] | int, layers: int) -> tuple[bool, ...]:
    """Takes a flag for each layer, or the distance between global layers."""
    if isinstance(is_local, int):
        return tuple((layer + 1) % is_local == 0 for layer in range(min(layers, MOST_LAYERS)))
    if len(is_local) != layers:
        raise DistillError(
            f"it has {layers} layers, and lists the kinds of {len(is_local)}. "
            "Give it one of its layer_types for each layer."
        )
    return tuple(not flag for flag in is_local)


def _write_config(shape: Shape) -> Config:
    kinds = ["sliding_attention", "full_attention"]
    return llama.write_config(shape, "gemma3_text") | {
        "architectures": ["Gemma3ForCausalLM"],
        "rope_local_base_freq": shape.local_rope["rope_theta"],
        "sliding_window": shape.window,
        "layer_types": [kinds[shape.is_global(layer)] for layer in range(shape.layers)],
        **shape.multipliers,
    }


def _read_keys(keys: Config) -> Config:
    if keys.get("final_logit_softcapping"):
        raise Unsupported("Gemma 3 with a soft cap can't be cut.")
    window = keys.get("attention.sliding_window")
    pattern = keys.get("attention.sliding_window_pattern", 6) if window else 1
    return {
        "global_pattern": _pattern(pattern, keys["block_count"]),
        "local_rope": read_rope({"rope_theta": keys.get("rope.freq_base_swa")}),
        "window": window or _DEFAULTS["sliding_window"],
        "multipliers": {_QUERY: keys["attention.key_length"]},
    }


def _write_keys(shape: Shape) -> Config:
    is_local = [not shape.is_global(layer) for layer in range(shape.layers)]
    if not any(is_local):  # llama.cpp would abort at a window that no layer has.
        return {}
    return {
        "attention.sliding_window": shape.window,
        "attention.sliding_window_pattern": is_local,
        "rope.freq_base_swa": shape.local_rope["rope_theta"],
    }


def _multiplied(modules: list[Stored], shape: Shape, query_scalar: float) -> list[Stored]:
    embedding = shape.hidden**0.5
    query = (shape.head_size / query_scalar) ** 0.5
    return scaled(modules, embed=embedding, q_norm=query, norm=1 / embedding if shape.tied else 1)


def _hf_modules(shape: Shape) -> list[Stored]:
    """transformers stores each gain less one."""
    modules = [
        *(stored for stored in QWEN3.hf_modules(shape) if stored.parts != ("ffn_norm",)),
        module("model.layers.{}.post_attention_layernorm", "o_norm"),
        module("model.layers.{}.pre_feedforward_layernorm", "ffn_norm"),
        module("model.layers.{}.post_feedforward_layernorm", "down_norm"),
    ]
    shifted = [replace(stored, shift=int("norm" in stored.parts[0])) for stored in modules]
    return _multiplied(shifted, shape, shape.multipliers[_QUERY])


def _gguf_modules(shape: Shape) -> list[Stored]:
    modules = [
        *QWEN3.gguf_modules(shape),
        module("blk.{}.post_attention_norm", "o_norm"),
        module("blk.{}.post_ffw_norm", "down_norm"),
    ]
    largest = shape.layers == _LARGEST_DEPTH
    return _multiplied(modules, shape, shape.hidden // shape.heads if largest else shape.head_size)


GEMMA3 = Family(
    name="gemma3",
    model_types=("gemma3", "gemma3_text"),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=_hf_modules,
    gguf_modules=_gguf_modules,
    capabilities=Capabilities(),
    traits=_TRAITS,
    free_heads=True,
    read_keys=_read_keys,
    write_keys=_write_keys,
)
