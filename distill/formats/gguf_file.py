"""Reads a GGUF's header and maps its tensors.

`gguf.GGUFReader` makes an array per token, which takes seconds on a real vocabulary, and it trusts
the counts in a damaged file. This reads the header directly and refuses such files by name.
"""

import mmap
import re
import struct
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from distill.util.errors import DistillError, Unsupported
from distill.util.files import require_fetched
from distill.util.pieces import in_pieces

Dims = tuple[int, ...]
Metadata = dict[str, GGUFValue]

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PIECE = 1 << 22  # weights compared at a time

# Limits on a header. The largest real ones have a few hundred keys, a few thousand tensors, about
# a million items in their arrays, and 20 MiB.
MOST_KEYS = 1 << 16
MOST_TENSORS = 1 << 17
MOST_ITEMS = 1 << 22
LARGEST_HEADER = 1 << 28


class NewerType(IntEnum):
    """Our llama.cpp runs these, and the gguf package does not list them yet."""

    Q2_0 = 42
    F8_E4M3 = 43


_TYPES: dict[int, Any] = {kind.value: kind for kind in (*NewerType, *GGMLQuantizationType)}
gguf.GGML_QUANT_SIZES.setdefault(_TYPES[NewerType.Q2_0], (64, 18))
gguf.GGML_QUANT_SIZES.setdefault(_TYPES[NewerType.F8_E4M3], (1, 1))


@cache
def is_readable(kind: GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True)
class Tensor:
    dims: tuple[int, ...]  # outermost first, as in numpy
    type: GGMLQuantizationType
    data: np.ndarray  # bytes, with one row of the tensor in each row
    mapping: mmap.mmap | None = None  # the file that `data` lies in

    def equals(self, other: "Tensor") -> bool:
        if self.dims != other.dims:
            return False
        for rows in np.array_split(np.arange(self.dims[0]), prod(self.dims) // _PIECE + 1):
            ours, theirs = [
                t.data[rows] if self.type == other.type else t.floats(rows) for t in (self, other)
            ]
            self._let_go()
            other._let_go()
            if not np.array_equal(ours, theirs):
                return False
        return True

    def floats(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Reads those `rows`, or all, as float32. It takes little memory beside the result."""
        if not is_readable(self.type):
            raise Unsupported(f"{self.type.name} weights can't be read. Use another quantisation.")
        if len(self.dims) == 1:
            whole = np.array(gguf.dequantize(self.data, self.type), np.float32).reshape(self.dims)
            return whole if rows is None else whole[rows]
        rows = np.arange(self.dims[0]) if rows is None else rows
        result = np.empty((len(rows), *self.dims[1:]), np.float32)

        def convert(piece: slice) -> None:
            result[piece] = gguf.dequantize(self.data[rows[piece]], self.type)
            self._let_go()

        in_pieces(len(rows), prod(self.dims[1:]), convert)
        return result

    def rows(self, numbers: Sequence[int] | np.ndarray) -> "Tensor":
        return Tensor((len(numbers), *self.dims[1:]), self.type, self.data[numbers])

    def as_matrix(self) -> "Tensor":
        """Lays a stack of matrices end to end."""
        if len(self.dims) < 3:
            return self
        data = self.data.reshape(-1, self.data.shape[-1])
        return Tensor((len(data), self.dims[-1]), self.type, data, self.mapping)

    def copy(self, parts: Sequence[int] | None = None) -> np.ndarray:
        """Copies its bytes, or those of these `parts` of its outermost dimension."""
        data = self.data.copy() if parts is None else self.data.reshape(self.dims[0], -1)[parts]
        self._let_go()
        return data

    def _let_go(self) -> None:
        """Pages that were read would otherwise count as ours, until a whole model does."""
        if self.mapping and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def is_piece(path: Path) -> bool:
    """Says whether it comes from a file that was cut anywhere, unlike the parts of a split."""
    return bool(re.search(r"\.part\d+of\d+$|\.gguf-split-[a-z]$", path.name))


def split_parts(path: Path) -> list[Path]:
    """Lists every file of the model that `path` is part of, in order."""
    match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    if not match or not int(match[2]):
        return [path]
    stem, count = match.groups()
    parts = [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
    for part in parts:
        if not part.is_file():
            raise DistillError(f"{part} is missing. Download every part into one folder.")
    return parts


def gguf_bytes(path: Path) -> int:
    return sum(part.stat().st_size for part in split_parts(path))


class GGUFFile:
    def __init__(self, path: Path) -> None:
        if is_piece(path):
            raise DistillError(
                f"{path} is one piece of a GGUF. Join them all in order, as in: "
                "cat model.gguf.part1of2 model.gguf.part2of2 > model.gguf"
            )
        self.parts = split_parts(path)
        self.metadata: Metadata = {}
        self.tensors: dict[str, Tensor] = {}
        for part in self.parts:
            try:
                metadata, tensors = _Parser(part).parse()
            except (struct.error, ValueError, KeyError, OverflowError, TypeError) as error:
                require_fetched(part)
                raise DistillError(
                    f"{part} is cut short or damaged ({error}). Download it again."
                ) from None
            self.metadata = metadata | self.metadata
            self.tensors |= tensors
        self.architecture: str = self.get("general.architecture", "")
        if self.architecture == "clip":
            raise DistillError(
                f"{path} is an mmproj file, the part of a model that sees or hears. "
                "Give the language model's GGUF, which is published beside it."
            )
        if self.get("general.type") == "adapter":
            raise DistillError(
                f"{path} is a LoRA adapter. Give its transformers folder, or merge it into its "
                "base with llama.cpp's llama-export-lora."
            )

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].value if key in self.metadata else default

    def setting(self, key: str, default: Any = None) -> Any:
        return self.get(f"{self.architecture}.{key}", default)

    @property
    def depth(self) -> int:
        """Counts the layers, without those of a multi-token head."""
        return self.setting("block_count", 0) - self.setting("nextn_predict_layers", 0)

    @property
    def step_bytes(self) -> int:
        """Counts the bytes that one token reads: its experts, and an embedding only if tied."""
        used = self.setting("expert_used_count", 1)
        shares = {"_exps": np.max(used) / max(self.setting("expert_count", 1), 1)}
        shares |= {"per_layer_token_embd.": 0, "token_embd.": "output.weight" not in self.tensors}
        sizes = (
            tensor.data.nbytes * next((share for part, share in shares.items() if part in name), 1)
            for name, tensor in self.tensors.items()
        )
        return round(sum(sizes))

    def altered(self, metadata: Metadata, tensors: dict[str, Tensor]) -> "GGUFFile":
        """Gives a view of the same files."""
        view = copy(self)
        view.metadata = metadata
        view.tensors = tensors
        return view

    def tokenizer_keys(self) -> Metadata:
        return {key: value for key, value in self.metadata.items() if key.startswith("tokenizer.")}


class _Parser:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.path = path
        self.offset = 0
        self.items = 0

    def parse(self) -> tuple[Metadata, dict[str, Tensor]]:
        magic, version, tensor_count, key_count = self.unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("not GGUF version 2 or 3")
        metadata = {self.string(): self.value() for _ in self.bounded(key_count, MOST_KEYS, "keys")}
        infos = [self.tensor_info() for _ in self.bounded(tensor_count, MOST_TENSORS, "tensors")]
        alignment = metadata["general.alignment"].value if "general.alignment" in metadata else 32
        start = self.offset + -self.offset % max(alignment, 1)
        tensors = {}
        for name, dims, kind, offset in infos:
            layout = gguf.quant_shape_to_byte_shape(dims, kind)
            if start + offset + prod(layout) > len(self.data):
                raise ValueError(f"tensor {name} ends beyond the end of the file")
            data = np.frombuffer(self.data, np.uint8, prod(layout), start + offset)
            tensors[name] = Tensor(dims, kind, data.reshape(layout), self.data)
        return metadata, tensors

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self.data, self.offset)
        self.offset += struct.calcsize("<" + layout)
        return values

    def bounded(self, count: int, most: int, what: str) -> range:
        if count > len(self.data) - self.offset:
            raise ValueError(f"a count of {count} is more than the file holds")
        if count > most:
            raise DistillError(
                f"the header of {self.path} has more {what} than the limit, and than any real "
                "model. Download it again."
            )
        return range(count)

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """Reads them in one tight loop, since a vocabulary has hundreds of thousands."""
        data = self.data
        end = self.offset
        items = []
        limit = min(len(data), LARGEST_HEADER)
        length_at = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > limit:
                self.offset = start
                self.bounded(end - start, LARGEST_HEADER - start, "bytes")
            items.append(data[start:end].decode(errors="surrogateescape"))
        self.offset = end
        return items

    def value(self) -> GGUFValue:
        kind = GGUFValueType(*self.unpack("I"))
        if kind == GGUFValueType.STRING:
            return GGUFValue(self.string(), kind)
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self.unpack(_SCALARS[kind])[0], kind)
        item, count = self.unpack("IQ")
        self.items += len(self.bounded(count, MOST_ITEMS - self.items, "items in its arrays"))
        if item == GGUFValueType.STRING:
            items = self.strings(count)
        else:
            items = list(self.unpack(f"{count}{_SCALARS[item]}"))
        return GGUFValue(items, kind, GGUFValueType(item))

    def tensor_info(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self.string()
        (rank,) = self.unpack("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"tensor {name} has {rank} dimensions")
        *dims, kind, offset = self.unpack(f"{rank}QIQ")
        if kind not in _TYPES:
            raise DistillError(
                f"{self.path} has weights of type {kind}, which our llama.cpp does not run. "
                "If it is from a fork or a newer llama.cpp, use another quantisation of the model."
            )
        return name, tuple(reversed(dims)), _TYPES[kind], offset
