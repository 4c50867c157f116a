"""A model of zeros takes as long as a real one, so a shape can be timed before it exists."""

import re
from dataclasses import replace
from math import gcd, prod
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, quantize
from gguf import GGMLQuantizationType as Type

from distill.families.family import Family
from distill.families.metadata import write_metadata
from distill.families.shape import DRAFT_IDS, HeadShape, Shape
from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.formats.quant import WRITABLE
from distill.util.machine import require_disk

_NOISY_ROWS = 1021  # Further rows repeat these.


def dummy_model(family: Family, shape: Shape, usual: Type, folder: Path) -> Path:
    dims = shape.tensors()
    tensors = {}
    for stored in family.gguf_tensors(shape):
        size = stored.dims(dims)
        kind = usual
        if stored.stays_f32(dims):
            kind = Type.F32
        elif size[-1] % GGML_QUANT_SIZES[kind][0]:
            kind = Type.F16 if size[-1] % 32 else Type.Q5_0  # as llama.cpp falls back
        carries = re.search("embed|norm|router", stored.parts[0])
        tensors[stored.name] = (_noise if carries else _zeros)(size, kind)
    if isinstance(shape, HeadShape) and "head.weight" in dims:
        ids = np.arange(shape.draft_vocab, dtype=np.int64)
        tensors[DRAFT_IDS] = LazyTensor(ids.shape, Type.I64, lambda: ids)
    metadata = write_metadata(family, shape) | blank_vocabulary(family.name, shape.vocab)
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    require_disk(sum(tensor.size for tensor in tensors.values()), path)
    write_gguf(path, family.name, metadata, tensors)
    return path


def reduced(shape: Shape, most: int) -> Shape:
    """Makes a shape shallower, and then narrower, until it has at most so many parameters."""
    while shape.parameters > most and shape.heads > 1:
        if shape.layers > 1 and shape.outer_parameters < 0.7 * most:
            shape = replace(shape, layers=shape.layers * 3 // 4)
            continue
        heads = shape.heads // 2
        shape = replace(
            shape,
            heads=heads,
            kv_heads=gcd(heads, shape.kv_heads),
            hidden=heads * shape.head_size,
            ffn=min(shape.ffn, max(shape.ffn // 512, 1) * 256),
        )
    return shape


def weights_read(shape: Shape) -> int:
    """Counts the weights that one token's pass reads."""
    return shape.active_parameters - (0 if shape.tied else shape.vocab * shape.hidden)


def _zeros(dims: tuple[int, ...], kind: Type) -> LazyTensor:
    block, size = GGML_QUANT_SIZES[kind]
    return LazyTensor(dims, kind, lambda: np.zeros(prod(dims) // block * size, np.uint8))


def _noise(dims: tuple[int, ...], kind: Type) -> LazyTensor:
    """With states of zero, a batch's tokens would share their experts, and heads would not run."""
    kind = kind if kind in WRITABLE else Type.Q8_0
    count = prod(dims[:-1])
    rows = np.random.default_rng(0).standard_normal((min(count, _NOISY_ROWS), dims[-1]), np.float32)
    return LazyTensor(dims, kind, lambda: quantize(rows, kind)[np.arange(count) % len(rows)])
