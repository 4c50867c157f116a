"""Granite is Llama with four multipliers. Its mixture of experts has a record of its own."""

from dataclasses import replace

from distill.families import llama
from distill.families.family import (
    Capabilities,
    Config,
    Family,
    Stored,
    gguf_experts,
    module,
    scaled,
    stacked_experts,
)
from distill.families.shape import Shape
from distill.util.errors import Unsupported

# transformers' names, and llama.cpp's.
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_UNSUPPORTED_KEYS = ("expert_shared_feed_forward_length", "deepstack_mapping")
_HYBRID = "granitemoehybrid"
_MOE = "model.layers.{}.block_sparse_moe"


def _read_config(config: Config) -> Shape:
    if config.get("model_type") == _HYBRID:
        _require_dense(config)
        config = config | {"intermediate_size": config["shared_intermediate_size"]}
    return replace(
        llama.read_config(config),
        multipliers={name: float(config.get(name, 1)) for name in _MULTIPLIERS},
        experts=config.get("num_local_experts", 0),
        used_experts=config.get("num_experts_per_tok", 0),
    )


def _require_dense(config: Config) -> None:
    """Granite 4's dense models are plain Granites under the hybrids' name."""
    attends = all("attention" in kind for kind in config.get("layer_types") or ["mamba"])
    has_rope = config.get("position_embedding_type") == "rope"
    if config.get("num_local_experts", 8) or not (attends and has_rope):
        raise Unsupported("Granite 4 with Mamba layers or experts can't be cut or converted.")


def _write_config(shape: Shape) -> Config:
    if not shape.experts:
        return llama.write_config(shape, "granite") | shape.multipliers
    return llama.write_config(shape, "granitemoe") | {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": shape.experts,
        "num_experts_per_tok": shape.used_experts,
        **shape.multipliers,
    }


def _read_keys(keys: Config) -> Config:
    if any(map(keys.get, _UNSUPPORTED_KEYS)) or keys.get("rope.scaling.finetuned") is False:
        raise Unsupported("Granite with shared experts, vision or no RoPE can't be cut.")
    plain = {"attention.scale": keys["attention.key_length"] ** -0.5}
    values = {name: keys.get(key) or plain.get(key, 1.0) for name, key in _MULTIPLIERS.items()}
    return {"multipliers": values}


def _read_moe_keys(keys: Config) -> Config:
    experts = {"experts": keys["expert_count"], "used_experts": keys["expert_used_count"]}
    return _read_keys(keys) | experts


def _multiplied(modules: list[Stored], shape: Shape) -> list[Stored]:
    embedding, attention, residual, logits = (shape.multipliers[name] for name in _MULTIPLIERS)
    return scaled(
        modules,
        embed=embedding,
        q=attention * shape.head_size**0.5,
        o=residual,
        down=residual,
        norm=1 / logits / (embedding if shape.tied else 1),
    )


def _hf_experts(shape: Shape) -> list[Stored]:
    return [
        module(f"{_MOE}.router.layer", "router"),
        stacked_experts(f"{_MOE}.input_linear", shape, "gate", "up"),
        stacked_experts(f"{_MOE}.output_linear", shape, "down"),
    ]


GRANITE = Family(
    name="granite",
    model_types=("granite", _HYBRID),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: _multiplied(llama.HF_MODULES, shape),
    gguf_modules=lambda shape: _multiplied(llama.gguf_modules(shape) + gguf_experts(shape), shape),
    capabilities=Capabilities(trimmable=True),
    read_keys=_read_keys,
    write_keys=lambda shape: {key: shape.multipliers[name] for name, key in _MULTIPLIERS.items()},
)

GRANITE_MOE = replace(
    GRANITE,
    name="granitemoe",
    model_types=("granitemoe",),
    hf_modules=lambda shape: _multiplied(llama.HF_MODULES + _hf_experts(shape), shape),
    read_keys=_read_moe_keys,
)
