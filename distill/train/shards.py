"""Stores tensors whose rows the workers share, with torch's distributed checkpoint.

Each worker writes and reads only its own rows, however many workers wrote them. The files are
safetensors, since torch's usual index is a pickle, which could run code.
"""

import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from distill.compute import distributed
from distill.util.files import checksum, remove

_TENSORS_A_FILE = 16  # A file's tensors are in main memory together.


def save(folder: Path, parts: dict[str, Tensor]) -> dict[str, int]:
    """All workers call this with their rows of the same tensors. It gives each file's checksum."""
    if not distributed.rank():
        remove(folder)
    rows = distributed.all_gather({name: len(part) for name, part in parts.items()})
    whole = {name: _shared(part, sum(own[name] for own in rows)) for name, part in parts.items()}
    files = {name: 1 + number // _TENSORS_A_FILE for number, name in enumerate(parts)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    try:
        checkpoint.save(whole, storage_writer=writer)
    except checkpoint.CheckpointException as error:  # a full disk
        raise OSError(f"can't write {folder}: {next(iter(error.failures.values()))[0]}") from None
    own = sorted(folder.iterdir())[distributed.rank() :: distributed.world_size()]
    sums = distributed.all_gather({file.name: checksum(file) for file in own})
    return {name: value for part in sums for name, value in part.items()}


def load(folder: Path, prefix: str) -> dict[str, Tensor]:
    """Gives this worker's rows of each tensor whose name starts so."""
    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    parts, wanted = {}, {}
    for name, stored in reader.read_metadata().state_dict_metadata.items():
        if name.startswith(prefix) and isinstance(stored, checkpoint.TensorStorageMetadata):
            rows, *rest = stored.size
            own = len(range(rows)[distributed.own_rows(rows)])
            parts[name] = torch.empty(own, *rest, dtype=stored.properties.dtype)
            wanted[name] = _shared(parts[name], rows)
    with warnings.catch_warnings(action="ignore"):  # that it loads without the other workers
        checkpoint.load(wanted, storage_reader=reader, no_dist=True)
    return parts


def _shared(part: Tensor, rows: int) -> Tensor:
    if (workers := distributed.world_size()) == 1:
        return part
    whole = torch.empty(rows, *part.shape[1:], device="meta")
    mesh = init_device_mesh(part.device.type, (workers,))
    return DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
