"""Pads a small Llama to a large one's cost. It says the same, so a draft's acceptance is real.

Usage: python -m benchmarks.padding GGUF OUT SIZE   (8B or 27B, for SmolLM2-1.7B)
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import TokenType

from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile, Tensor
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.util.files import atomic


class Padding(NamedTuple):
    layers: int
    ffn_times: int


_TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
SIZES = {"8B": Padding(36, 4), "27B": Padding(64, 8)}


def padded_tensors(file: GGUFFile, padding: Padding) -> dict[str, LazyTensor]:
    """Added layers come last, so that a head finds its layers where they were."""
    tensors = {}
    for name, tensor in file.tensors.items():
        if not name.startswith("blk."):
            tensors[name] = _padded(tensor, name, 1, is_added=False)
            continue
        _, layer, part = name.split(".", 2)
        for number in range(int(layer), max(padding.layers, file.depth), file.depth):
            own = _padded(tensor, part, padding.ffn_times, is_added=number >= file.depth)
            tensors[f"blk.{number}.{part}"] = own
    return tensors


def _padded(tensor: Tensor, part: str, times: int, *, is_added: bool) -> LazyTensor:
    """Whatever was added writes zeros to the residual stream. Zero bytes are zeros in any type."""
    if part.startswith(("ffn_gate", "ffn_up")):
        dims = tensor.dims[0] * times, tensor.dims[1]
        return LazyTensor(dims, tensor.type, partial(np.tile, tensor.data, (times, 1)))
    if not part.startswith(("ffn_down", "attn_output")):
        return LazyTensor(tensor.dims, tensor.type, partial(np.asarray, tensor.data))
    times = times if part.startswith("ffn_down") else 1

    def data() -> np.ndarray:
        added = (times - 1) * tensor.data.shape[1]
        return np.pad(tensor.data * (not is_added), [(0, 0), (0, added)])

    return LazyTensor((tensor.dims[0], tensor.dims[1] * times), tensor.type, data)


def pad(source: Path, out: Path, padding: Padding) -> None:
    file = GGUFFile(source)
    if file.architecture != "llama" or file.setting("expert_count"):
        sys.exit(f"Only a dense Llama can be padded, and {source} is none.")
    sizes = {
        "llama.block_count": max(padding.layers, file.depth),
        "llama.feed_forward_length": file.setting("feed_forward_length") * padding.ffn_times,
    }
    metadata = file.metadata | {k: replace(file.metadata[k], value=n) for k, n in sizes.items()}
    with atomic(out) as scratch:
        write_gguf(scratch, "llama", metadata, padded_tensors(file, padding))


def widen(source: Path, out: Path, vocab_size: int) -> None:
    """Pads any model's or head's vocabulary with unused tokens, whose rows are zeros."""
    file = GGUFFile(source)
    own = len(file.get(_TOKENS))
    added = vocab_size - own
    longer = {
        _TOKENS: [*file.get(_TOKENS), *(f"[PAD{n}]" for n in range(own, vocab_size))],
        _TYPES: [*file.get(_TYPES), *[TokenType.UNUSED] * added],
        f"{file.architecture}.vocab_size": vocab_size,
    }
    metadata = {k: replace(v, value=longer.get(k, v.value)) for k, v in file.metadata.items()}

    trimmed = ("output.weight", "markov_w2.weight") * (DRAFT_IDS in file.tensors)

    def widened(name: str, tensor: Tensor) -> LazyTensor:
        if len(tensor.dims) != 2 or tensor.dims[0] != own or name in trimmed:
            return LazyTensor(tensor.dims, tensor.type, partial(np.asarray, tensor.data))
        data = partial(np.pad, tensor.data, [(0, added), (0, 0)])
        return LazyTensor((vocab_size, tensor.dims[1]), tensor.type, data)

    with atomic(out) as scratch:
        tensors = {name: widened(name, tensor) for name, tensor in file.tensors.items()}
        write_gguf(scratch, file.architecture, metadata, tensors)


if __name__ == "__main__":
    pad(Path(sys.argv[1]), Path(sys.argv[2]), SIZES[sys.argv[3]])
