"""Writes a model of square matrices that says nothing, to try llama.cpp's code on."""

from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType, quant_shape_to_byte_shape

from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf

_MATRICES = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
_HEAD = 128


def write_blank(path: Path, width: int, layers: int, kind: Type) -> None:
    square = width, width
    zeros = partial(np.zeros, quant_shape_to_byte_shape(square, kind), np.uint8)
    matrix = LazyTensor(square, kind, zeros)
    norm = LazyTensor((width,), Type.F32, partial(np.ones, width, np.float32))
    tensors = {"token_embd.weight": matrix, "output_norm.weight": norm}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}.weight": matrix for name in _MATRICES}
        tensors |= {f"blk.{layer}.{name}_norm.weight": norm for name in ("attn", "ffn")}
    sizes = dict.fromkeys(("context_length", "embedding_length", "feed_forward_length"), width)
    sizes |= {"block_count": layers, "attention.head_count": max(width // _HEAD, 1)}
    metadata = {f"llama.{key}": GGUFValue(n, GGUFValueType.UINT32) for key, n in sizes.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = GGUFValue(1e-5, GGUFValueType.FLOAT32)
    write_gguf(path, "llama", metadata | blank_vocabulary("llama", width), tensors)
