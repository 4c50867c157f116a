"""Random weights in any shape, as bfloat16 shards. They show memory and time, never quality."""

import shutil
from functools import partial
from itertools import groupby
from math import log2
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.common import SIBLING
from distill.families.family import Family
from distill.families.shape import Shape
from distill.formats.gguf_file import Dims
from distill.formats.gguf_writer import Pending
from distill.formats.safetensors_file import write_safetensors
from distill.models.locating import locate
from distill.util.files import write_json
from distill.util.machine import require_disk

_ONE, _SIGN_AND_FRACTION = 0x3F80, 0x807F


def write_generated(folder: Path, family: Family, shape: Shape) -> Path:
    """A shard for each block, and SmolLM2's tokenizer."""
    require_disk(2 * shape.parameters, folder)
    folder.mkdir()
    dims, rng = shape.tensors(), np.random.default_rng(0)
    by_block = groupby(family.hf_tensors(shape), lambda stored: stored.parts[0].partition(".")[0])
    for number, (_, group) in enumerate(by_block):
        tensors = {
            s.name: Pending(s.dims(dims), Type.BF16, partial(_bits, s.name, s.dims(dims), rng))
            for s in group
        }
        write_safetensors(folder / f"model-{number:05}.safetensors", tensors)
    write_json(folder / "config.json", family.write_config(shape))
    for file in locate(SIBLING, weights=False).glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


def _bits(name: str, dims: Dims, rng: np.random.Generator) -> np.ndarray:
    if len(dims) == 1:
        return np.full(dims, _ONE * name.endswith("weight"), np.uint16)
    bits = rng.integers(0, 1 << 16, dims, np.uint16)
    bits &= _SIGN_AND_FRACTION
    bits |= _ONE - (round(log2(dims[1]) / 2) + 1 << 7)  # about one over the root of the width
    return bits
