"""Qwen3's mixture of experts has them in every layer, and none that is shared."""

from dataclasses import replace

from distill.families.family import Capabilities, Config, Stored, gguf_experts, module
from distill.families.qwen3 import QWEN3
from distill.families.shape import Shape
from distill.util.errors import DistillError

_FFN = "expert_feed_forward_length"


def _read_config(config: Config) -> Shape:
    some_dense = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    if some_dense or not config.get("norm_topk_prob"):
        raise DistillError(
            "llama.cpp runs Qwen3's experts only in every layer, and with norm_topk_prob. "
            "Use the original model."
        )
    usual = {"head_dim": None}
    config = config | {"layer_types": ["sliding_attention"]}  # A window holds in every layer.
    return replace(
        QWEN3.read_config(usual | config | {"intermediate_size": config["moe_intermediate_size"]}),
        experts=config.get("num_experts") or config["num_local_experts"],
        used_experts=config["num_experts_per_tok"],
    )


def _write_config(shape: Shape) -> Config:
    return QWEN3.write_config(shape) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "moe_intermediate_size": shape.ffn,
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.used_experts,
        "norm_topk_prob": True,
    }


def _read_keys(keys: Config) -> Config:
    used = keys["expert_used_count"]
    ffn = keys.get(_FFN) or keys["feed_forward_length"] // used
    return {"experts": keys["expert_count"], "used_experts": used, "ffn": ffn}


def _hf_modules(shape: Shape) -> list[Stored]:
    experts = (
        module(f"model.layers.{{}}.mlp.experts.{expert}.{name}_proj", f"{name}_{expert}")
        for expert in range(shape.experts)
        for name in ("gate", "up", "down")
    )
    return [*QWEN3.hf_modules(shape), module("model.layers.{}.mlp.gate", "router"), *experts]


QWEN3_MOE = replace(
    QWEN3,
    name="qwen3moe",
    model_types=("qwen3_moe",),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=_hf_modules,
    gguf_modules=lambda shape: QWEN3.gguf_modules(shape) + gguf_experts(shape),
    capabilities=Capabilities(trimmable=True),
    read_keys=_read_keys,
    write_keys=lambda shape: {_FFN: shape.ffn},
)
