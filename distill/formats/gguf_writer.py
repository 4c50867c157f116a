"""Writes a GGUF one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from distill.formats.gguf_file import Dims, Metadata, Tensor


@dataclass(frozen=True)
class LazyTensor:
    """This tensor's bytes are made only when their turn comes."""

    dims: Dims
    type: GGMLQuantizationType
    data: Callable[[], np.ndarray]

    @classmethod
    def of_floats(
        cls, dims: Dims, kind: GGMLQuantizationType, make: Callable[[], np.ndarray]
    ) -> "LazyTensor":
        return cls(dims, kind, lambda: gguf.quantize(make(), kind))

    def floats(self) -> np.ndarray:
        return Tensor(self.dims, self.type, self.data().view(np.uint8)).floats()

    @property
    def size(self) -> int:
        return prod(gguf.quant_shape_to_byte_shape(self.dims, self.type))


def write_gguf(
    path: Path, architecture: str, metadata: Metadata, tensors: dict[str, LazyTensor]
) -> None:
    with _begun(path, architecture, metadata, tensors) as writer:
        for tensor in tensors.values():
            writer.write_tensor_data(tensor.data())


def write_header(
    path: Path, architecture: str, metadata: Metadata, tensors: dict[str, LazyTensor]
) -> None:
    with _begun(path, architecture, metadata, tensors) as writer:
        writer.write_padding(writer.fout[0], writer.fout[0].tell())


@contextmanager
def _begun(
    path: Path, architecture: str, metadata: Metadata, tensors: dict[str, LazyTensor]
) -> Iterator[Any]:
    writer = gguf.GGUFWriter(path, architecture)
    try:
        for key, field in metadata.items():
            layout_key = key.startswith(("general.architecture", "general.alignment", "split."))
            if not layout_key and field.value != []:
                writer.add_key_value(key, _encoded(field.value), field.type, field.sub_type)
        for name, tensor in tensors.items():
            writer.add_tensor_info(name, tensor.dims, np.dtype("f4"), tensor.size, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer
    finally:
        writer.close()


def _encoded(value: Any) -> Any:
    """Tokens need not be valid UTF-8; they go back out as the bytes that they came in as."""
    if isinstance(value, list):
        return [_encoded(item) for item in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def blank_vocabulary(architecture: str, size: int) -> Metadata:
    """This is for a file that only we load. llama.cpp takes it as no model's draft."""
    names = [str(token) for token in range(size)]
    return {
        "tokenizer.ggml.model": GGUFValue("none", GGUFValueType.STRING),
        "tokenizer.ggml.tokens": GGUFValue(names, GGUFValueType.ARRAY, GGUFValueType.STRING),
        f"{architecture}.vocab_size": GGUFValue(size, GGUFValueType.UINT32),
    }
