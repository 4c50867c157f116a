"""Keeps tensors on disk until they are asked for."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor


class DiskTensors(Mapping[str, Tensor]):
    """Its file has no name, so even a killed process leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        weakref.finalize(self, self._file.close)

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self._places[name] = self._file.seek(0, os.SEEK_END), tensor.shape, tensor.dtype
        self._file.write(_bytes_of(tensor.cpu().contiguous()))

    def __getitem__(self, name: str) -> Tensor:
        start, dims, dtype = self._places[name]
        tensor = torch.empty(dims, dtype=dtype)
        self._file.seek(start)
        self._file.readinto(_bytes_of(tensor))
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
