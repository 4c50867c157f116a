"""Qwen3 is Llama with a norm on each query and key head."""

from dataclasses import replace

from distill.families import llama, qwen2
from distill.families.family import Capabilities, Family, module

_NORMS = ("q_norm", "k_norm")

QWEN3 = Family(
    name="qwen3",
    model_types=("qwen3",),
    read_config=lambda config: replace(qwen2.read_config({"head_dim": 128} | config), qk_norm=True),
    write_config=lambda shape: llama.write_config(shape, "qwen3"),
    hf_modules=lambda shape: [
        *llama.HF_MODULES,
        *(module(f"model.layers.{{}}.self_attn.{name}", name) for name in _NORMS),
    ],
    gguf_modules=lambda shape: [
        *qwen2.GGUF_MODULES,
        *(module(f"blk.{{}}.attn_{name}", name) for name in _NORMS),
    ],
    capabilities=Capabilities(trimmable=True, shareable=True),
    traits={"qk_norm": True},
    free_heads=True,
)
