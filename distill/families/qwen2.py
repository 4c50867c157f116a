"""Qwen2 and Qwen2.5 are Llama with biases on Q, K and V."""

from dataclasses import replace

from distill.families import llama
from distill.families.family import GGUF_COMMON, GGUF_NORMS, Capabilities, Family, module

GGUF_MODULES = [*GGUF_COMMON, *GGUF_NORMS, *(module(f"blk.{{}}.attn_{x}", x) for x in "qkv")]

QWEN2 = Family(
    name="qwen2",
    model_types=("qwen2",),
    read_config=lambda config: replace(llama.read_config(config), biased=("q", "k", "v")),
    write_config=lambda shape: llama.write_config(shape, "qwen2"),
    hf_modules=lambda shape: llama.HF_MODULES,
    gguf_modules=lambda shape: GGUF_MODULES,
    capabilities=Capabilities(trimmable=True, shareable=True),
)
