"""Qwen2 and Qwen2.5 are Llama with biases on Q, K and V."""

from dataclasses import replace

from distill.families import llama
from distill.families.family import GGUF_COMMON, GGUF_NORMS, Capabilities, Config, Family, module
from distill.families.shape import Shape

GGUF_MODULES = [*GGUF_COMMON, *GGUF_NORMS, *(module(f"blk.{{}}.attn_{x}", x) for x in "qkv")]


def read_config(config: Config) -> Shape:
    """Reads what Qwen2 and Qwen3 share."""
    shape = llama.read_config({"max_position_embeddings": 32768} | config, takes_llama3=False)
    is_local = config.get("max_window_layers", 28) < shape.layers
    if kinds := config.get("layer_types"):
        is_local = "sliding_attention" in kinds
    if is_local and config.get("use_sliding_window"):
        llama.require_no_window(config.get("sliding_window", 4096), shape)
    return shape


QWEN2 = Family(
    name="qwen2",
    model_types=("qwen2",),
    read_config=lambda config: replace(read_config(config), biased=("q", "k", "v")),
    write_config=lambda shape: llama.write_config(shape, "qwen2"),
    hf_modules=lambda shape: llama.HF_MODULES,
    gguf_modules=lambda shape: GGUF_MODULES,
    capabilities=Capabilities(trimmable=True, shareable=True),
)
