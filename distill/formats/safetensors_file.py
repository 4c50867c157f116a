"""Maps and writes safetensors files.

The library's own reader needs torch for bfloat16, and its writer needs every tensor in memory.
"""

import json
import mmap
import re
import struct
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from distill.formats.gguf_file import Tensor
from distill.formats.gguf_writer import LazyTensor
from distill.util.errors import DistillError
from distill.util.files import read_json, require_fetched

HEAD = "lm_head.weight"
EMBEDDING = re.compile(r"\b(embed_tokens|word_embeddings|wte)\.weight$")

_TYPES = {name: GGMLQuantizationType[name] for name in ("F32", "F16", "BF16", "I64")}


def has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def map_shards(folder: Path) -> dict[str, Tensor]:
    if (whole := folder / "model.safetensors").exists():  # An index beside it is an older save's.
        shards = [whole]
    elif (index := folder / "model.safetensors.index.json").exists():
        shards = [folder / name for name in sorted({*read_json(index)["weight_map"].values()})]
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise DistillError(
            f"{folder} has no .safetensors weights, and pickled ones are never loaded. "
            "Use a safetensors or GGUF copy of the model."
        )
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        tensors |= map_shard(shard)
    return tensors


def map_shard(path: Path) -> dict[str, Tensor]:
    try:
        return _mapped(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error):
        if path.is_file():
            require_fetched(path)
        raise DistillError(f"{path} is missing or cut short. Download it again.") from None


def write_safetensors(path: Path, tensors: dict[str, LazyTensor]) -> None:
    """Writes one tensor at a time. Wider types go first, which keeps each aligned."""
    names = sorted(tensors, key=lambda name: -gguf.GGML_QUANT_SIZES[tensors[name].type][1])
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = end, (end := end + tensor.size)
        header[name] = {"dtype": tensor.type.name, "shape": tensor.dims, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            data = np.ascontiguousarray(tensors[name].data())
            assert data.nbytes == tensors[name].size, name
            file.write(data.data)
            del data


def _mapped(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    start = 8 + struct.unpack_from("<Q", mapping)[0]
    if start > min(len(data), 1 << 27):
        raise ValueError("the header is longer than the file")
    tensors = {}
    for name, entry in json.loads(mapping[8:start]).items():
        if (kind := _TYPES.get(entry.get("dtype"))) is not None and entry["shape"]:
            layout = gguf.quant_shape_to_byte_shape(entry["shape"], kind)
            rows = data[start + entry["data_offsets"][0] :][: prod(layout)].reshape(layout)
            tensors[name] = Tensor(tuple(entry["shape"]), kind, rows, mapping)
    return tensors
