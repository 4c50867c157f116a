"""Writes a mixture of experts with fewer of them. Each expert is a slice of bytes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from distill.formats.gguf_file import GGUFFile, Metadata, Tensor
from distill.formats.gguf_writer import LazyTensor
from distill.util.errors import DistillError

Kept = Mapping[int, tuple[int, ...]]  # each layer's experts that stay, in rising order

# Shared experts have other names. Each of these has a row, or a matrix, for every routed expert.
_ROUTED = re.compile(
    r"blk\.(\d+)\.(ffn_(up|down|gate|gate_up)_exps|ffn_gate_inp|exp_probs_b(_vl)?)\.(\w+)"
)
_UNCUTTABLE = {
    "ffn_gate_tid2eid": "some layers route by a table of tokens",
    "_chexps": "its experts have further ones that go by their numbers",
    "attn_v_exps": "its attention has experts too",
    "ffn_up.0.": "each is a tensor of its own, as in the oldest files",
}


def expert_count(file: GGUFFile) -> int:
    return int(np.max(file.setting("expert_count", 0)))


def expert_groups(file: GGUFFile) -> int:
    """The router first picks groups of adjacent experts, which must stay equally large."""
    return file.setting("expert_group_count") or 1


def expert_layers(file: GGUFFile) -> list[int]:
    return sorted({int(found[1]) for name in file.tensors if (found := _ROUTED.fullmatch(name))})


def possible_counts(file: GGUFFile) -> range:
    """Gives the numbers of experts that a cut may keep."""
    if obstacle(file):
        return range(0)
    groups = expert_groups(file)
    least = int(np.max(file.setting("expert_used_count")))
    if groups > 1:  # A group is scored by its best two, and the chosen groups must hold enough.
        least = groups * max(2, -(-least // file.setting("expert_group_used_count", 1)))
    return range(max(least, 2), expert_count(file), groups)


def obstacle(file: GGUFFile) -> str | None:
    if expert_count(file) < 2:
        return "it has none"
    return next((why for part, why in _UNCUTTABLE.items() for n in file.tensors if part in n), None)


def require_count(file: GGUFFile, name: str, count: int) -> None:
    if why := obstacle(file):
        raise DistillError(f"the experts of {name} can't be cut: {why}. Give --layers instead.")
    if count not in (counts := possible_counts(file)):
        step = f", in steps of {counts.step}, since they are in groups" * (counts.step > 1)
        fix = f"Give {counts[0]} to {counts[-1]}{step}." if counts else "Give --layers instead."
        raise DistillError(f"--experts is {count}, and {name} has {expert_count(file)}. {fix}")


def is_routed(file: GGUFFile, name: str) -> bool:
    """Gemma 4's router has a scale for its input, under the same name."""
    found = _ROUTED.fullmatch(name)
    is_input_scale = found and found[2] == "ffn_gate_inp" and found[5] not in ("weight", "bias")
    return bool(found) and not is_input_scale and file.tensors[name].dims[0] == expert_count(file)


def thinned(file: GGUFFile, name: str, tensor: Tensor, kept: Kept) -> LazyTensor:
    """`tensor` stands in the place of the file's own of this name."""
    if not (kept and is_routed(file, name)):
        return LazyTensor(tensor.dims, tensor.type, tensor.copy)
    experts = list(kept[int(name.split(".")[1])])
    return LazyTensor((len(experts), *tensor.dims[1:]), tensor.type, partial(tensor.copy, experts))


def restated(file: GGUFFile, metadata: Metadata, kept: Kept) -> Metadata:
    if not kept:
        return metadata
    key = f"{file.architecture}.expert_count"
    return metadata | {key: replace(metadata[key], value=len(next(iter(kept.values()))))}
