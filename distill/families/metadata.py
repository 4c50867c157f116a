"""Writes a Shape as GGUF metadata, and reads it back. The keys are the same in every family."""

import re
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from gguf import GGUFValue, GGUFValueType

from distill.families.family import Config, Family
from distill.families.rope import ROTARY_SHARE, llama3_settings, rotary_size, yarn_gain
from distill.families.shape import Shape
from distill.formats.gguf_file import GGUFFile, Metadata
from distill.formats.record import ShapeSummary
from distill.util.errors import Unsupported

ROPE_DIVISORS = "rope_freqs.weight"

_SIZES = {
    "layers": "block_count",
    "context": "context_length",
    "hidden": "embedding_length",
    "ffn": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
}
_ROPE_SCALING = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_EXTRA_GAIN = "rope.scaling.attn_factor"
_ROTARY_SIZE = "rope.dimension_count"
_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}


def _epsilon_key(layer_norm: bool) -> str:
    return "attention.layer_norm_epsilon" if layer_norm else "attention.layer_norm_rms_epsilon"


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, list):
        kind = GGUFValueType.BOOL if isinstance(value[0], bool) else GGUFValueType.INT32
        return GGUFValue(value, GGUFValueType.ARRAY, kind)
    return GGUFValue(value, _TYPES[type(value)])


def write_metadata(family: Family, shape: Shape) -> Metadata:
    values: dict[str, Any] = {key: getattr(shape, name) for name, key in _SIZES.items()}
    values["attention.value_length"] = shape.head_size
    values["vocab_size"] = shape.vocab
    values[_epsilon_key(shape.layer_norm)] = float(shape.norm_eps)
    if shape.rope:
        values["rope.freq_base"] = shape.rope["rope_theta"]
        values[_ROTARY_SIZE] = rotary_size(shape.rope, shape.head_size)
    if shape.rope.get("rope_type") in ("linear", "yarn"):
        rope = shape.rope | {"factor": float(shape.rope["factor"])}
        values |= {key: rope[name] for name, key in _ROPE_SCALING.items() if name in rope}
        if "attention_factor" in rope:  # llama.cpp multiplies its own gain by this.
            values[_EXTRA_GAIN] = rope["attention_factor"] / yarn_gain(rope["factor"])
    if shape.experts:
        values |= {"expert_count": shape.experts, "expert_used_count": shape.used_experts}
    values |= family.write_keys(shape)
    keys = {f"{family.name}.{key}": _typed(value) for key, value in values.items()}
    return keys | shape.metadata()


def read_metadata(family: Family, file: GGUFFile) -> Shape:
    prefix = f"{family.name}."
    values = {key.removeprefix(prefix): field.value for key, field in file.metadata.items()}
    values.setdefault(_SIZES["kv_heads"], values[_SIZES["heads"]])
    values.setdefault(_SIZES["head_size"], values[_SIZES["hidden"]] // values[_SIZES["heads"]])
    fields: Config = {name: values[key] for name, key in _SIZES.items()}
    fields |= {"rope": _read_rope(values, file)} | family.traits | family.read_keys(values)
    if values.get("expert_count") and "experts" not in fields:
        raise Unsupported(f"a {family.name} model with experts can't be cut.")
    table = file.tensors.get("token_embd.weight")  # A head may use its target's.
    shape = Shape(
        vocab=table.dims[0] if table else len(file.metadata["tokenizer.ggml.tokens"].value),
        norm_eps=values[_epsilon_key(family.traits.get("layer_norm", False))],
        tied="output.weight" not in file.tensors,
        **fields,
    )
    norms = [name for name in file.tensors if re.fullmatch(r"blk\.0\..*norm.*\.weight", name)]
    shape = replace(shape, shared_norm=shape.parallel and len(norms) == 1)
    has_bias = {
        part
        for stored in family.gguf_modules(shape)
        if f"{stored.name.format(0)}.bias" in file.tensors
        for part in stored.parts
    }
    biased = tuple(x for x in (*"qkvo", "gate", "up", "down") if x in has_bias)
    return family.read_head(replace(shape, biased=biased), file)


def _size(file: GGUFFile, name: str, default: int = 0) -> int:
    """Gives the largest, where layers differ."""
    return int(np.max(file.setting(_SIZES.get(name, name), default)))


def file_summary(file: GGUFFile) -> ShapeSummary:
    """Describes any file, even a head without tables."""
    summary = ShapeSummary(
        parameters=sum(prod(tensor.dims) for tensor in file.tensors.values()),
        layers=len({name.split(".")[1] for name in file.tensors if name.startswith("blk.")}),
        hidden=_size(file, "hidden"),
        heads=_size(file, "heads"),
        kv_heads=_size(file, "kv_heads"),
        ffn=_size(file, "ffn"),
    )
    if experts := _size(file, "expert_count"):
        summary.experts = experts
    return summary


def active_shape(file: GGUFFile) -> Shape:
    """Describes any architecture. Its FFN stands for all that a token uses beside attention."""
    size = partial(_size, file)
    hidden = size("hidden")
    heads = max(size("heads"), 1)
    bare = Shape(
        layers=file.depth,
        hidden=hidden,
        heads=heads,
        kv_heads=size("kv_heads") or heads,
        head_size=size("head_size", hidden // heads),
        ffn=0,
        vocab=file.tensors["token_embd.weight"].dims[0],
        context=size("context", 2048),
        norm_eps=1e-5,
        tied="output.weight" not in file.tensors,
        rope={"rope_type": "default", "rope_theta": 10000.0},
        recurrent_state=file.depth * size("ssm.inner_size") * size("ssm.state_size"),
    )
    used = size("expert_used_count", 1) / max(size("expert_count"), 1)
    active = sum(
        prod(t.dims) * (used if "_exps" in name else 1) for name, t in file.tensors.items()
    )
    ffn = (active - bare.parameters) / (3 * bare.layers * hidden)
    return replace(bare, ffn=max(round(ffn / 32), 1) * 32)


def _read_rope(values: dict[str, Any], file: GGUFFile) -> Config:
    theta = values.get("rope.freq_base", 10000.0)
    if ROPE_DIVISORS in file.tensors:
        return llama3_settings(file.tensors[ROPE_DIVISORS].floats(), theta)
    rope = {"rope_type": "default", "rope_theta": theta}
    if (share := values.get(_ROTARY_SIZE, 0) / values[_SIZES["head_size"]]) not in (0, 1):
        rope[ROTARY_SHARE] = share
    if values.get(_ROPE_SCALING["rope_type"]) in ("linear", "yarn"):
        rope |= {name: values[key] for name, key in _ROPE_SCALING.items() if key in values}
        if rope["rope_type"] == "yarn" and _EXTRA_GAIN in values:
            rope["attention_factor"] = values[_EXTRA_GAIN] * yarn_gain(rope["factor"])
    return rope
