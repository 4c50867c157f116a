"""A model of zeros takes as long as a real one, so a shape can be timed before it exists."""

from dataclasses import replace
from math import gcd, prod
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from distill.families.family import Family
from distill.families.metadata import write_metadata
from distill.families.shape import DRAFT_IDS, HeadShape, Shape
from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.util.machine import require_disk


def dummy_model(family: Family, shape: Shape, usual: Type, folder: Path) -> Path:
    dims = shape.tensors()
    tensors = {}
    for stored in family.gguf_tensors(shape):
        size = stored.dims(dims)
        kind = usual
        if len(size) == 1 or stored.parts == ("positions.weight",):
            kind = Type.F32
        elif size[-1] % GGML_QUANT_SIZES[kind][0]:
            kind = Type.F16 if size[-1] % 32 else Type.Q5_0  # as llama.cpp falls back
        tensors[stored.name] = _zeros(size, kind)
    if isinstance(shape, HeadShape):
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
            ffn=max(shape.ffn // 512, 1) * 256,
        )
    return shape


def weights_read(shape: Shape) -> int:
    """Counts the weights that one token's pass reads."""
    return shape.parameters - (0 if shape.tied else shape.vocab * shape.hidden)


def _zeros(dims: tuple[int, ...], kind: Type) -> LazyTensor:
    block, size = GGML_QUANT_SIZES[kind]
    return LazyTensor(dims, kind, lambda: np.zeros(prod(dims) // block * size, np.uint8))
