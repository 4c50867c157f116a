"""SmolLM3 is Llama without RoPE in every fourth layer."""

from dataclasses import replace

from distill.families import llama
from distill.families.family import Capabilities, Config, Family
from distill.families.shape import Shape
from distill.util.errors import DistillError

_EVERY = 4  # llama.cpp has no setting for it.
_TRAITS: Config = {"global_pattern": (False,) * (_EVERY - 1) + (True,), "global_rope": False}


def _read_config(config: Config) -> Shape:
    defaults = {"tie_word_embeddings": True, "rope_theta": 2e6, "max_position_embeddings": 32768}
    shape = replace(llama.read_config(defaults | config, takes_llama3=False), **_TRAITS)
    every = config.get("no_rope_layer_interval", _EVERY)
    has_rope = config.get("no_rope_layers") or [(n + 1) % every for n in range(shape.layers)]
    differs = any(bool(has_rope[n]) == shape.is_global(n) for n in range(shape.layers))
    if differs or shape.biased or config.get("use_sliding_window"):
        raise DistillError(
            "llama.cpp runs SmolLM3 only without biases or windows, and without RoPE in every "
            "fourth layer. Use the original model."
        )
    return shape


def _write_config(shape: Shape) -> Config:
    own = {"architectures": ["SmolLM3ForCausalLM"], "pad_token_id": None}
    return llama.write_config(shape, "smollm3") | own


SMOLLM3 = Family(
    name="smollm3",
    model_types=("smollm3",),
    read_config=_read_config,
    write_config=_write_config,
    hf_modules=lambda shape: llama.HF_MODULES,
    gguf_modules=llama.gguf_modules,
    capabilities=Capabilities(trimmable=True),
    traits=_TRAITS,
)
