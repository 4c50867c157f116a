"""Chooses who writes: a server, llama.cpp, torch on a GPU, or one of those in every worker."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from distill.compute import distributed
from distill.compute.device import compute_dtype, open_device, own_memory
from distill.generate import capacity
from distill.generate.capacity import LONGEST
from distill.generate.networks import Network, OwnNetwork, SpreadNetwork, gpu_room
from distill.generate.on_engine import engine_writer
from distill.generate.on_torch import TorchWriter
from distill.generate.reading import torch_reads
from distill.generate.served import ServedWriter
from distill.generate.server import Server
from distill.generate.workers import SharedWriter
from distill.generate.writer import Writer
from distill.llamacpp import Model, Placement
from distill.models.weights import Weights, open_teacher


def writer_for(
    teacher: Weights,
    target: Model,
    placement: Placement,
    layers: Sequence[int],
    server: Server | None,
    tokens: int | None,
) -> Writer:
    """It takes no more memory than so many `tokens` need, if their number is known."""
    if server:
        return ServedWriter(server, target, min(teacher.shape.context, LONGEST))
    # One model that is spread over all GPUs leaves the other workers nothing to do.
    device = open_device(placement)
    spread = target.gpu_layers or _spreads(teacher, target, device)
    if distributed.world_size() > 1 and (not spread or _suits_torch(teacher, target, device)):
        paths = teacher.path, target.file.parts[0]
        return SharedWriter(partial(_workers_own, *paths, placement, layers, tokens))
    return _local(teacher, target, placement, layers, tokens)


def _workers_own(
    teacher: Path, target: Path, placement: Placement, layers: Sequence[int], tokens: int | None
) -> Writer:
    own = distributed.share_of(placement)
    return _local(open_teacher(teacher), Model(target), own, layers, tokens)


def _local(
    teacher: Weights, target: Model, placement: Placement, layers: Sequence[int], tokens: int | None
) -> Writer:
    device = open_device(placement)
    shape = teacher.shape
    context = min(target.trained_context, LONGEST)
    network: Network
    if torch_reads(layers) and _suits_torch(teacher, target, device):
        network = OwnNetwork(teacher, device)
    elif torch_reads(layers) and _spreads(teacher, target, device):
        network = SpreadNetwork(teacher.path, device, max_memory=gpu_room())
    else:
        workers = distributed.local_world_size()
        return engine_writer(target, shape, placement.threads, tokens, layers, workers)
    free = _free(device) if isinstance(network, OwnNetwork) else _on_all_gpus()
    batch = capacity.batch(shape, free * 2 // compute_dtype(device).itemsize, True, tokens)
    return TorchWriter(network, target, *batch, context, layers)


def _suits_torch(teacher: Weights, target: Model, device: torch.device) -> bool:
    """On a GPU that holds the teacher, only torch keeps the logits there."""
    fits = capacity.suits_torch(teacher.shape, _free(device))
    return fits and teacher.shape.vocab == target.vocab_size and not teacher.opaque


def _spreads(teacher: Weights, target: Model, device: torch.device) -> bool:
    """Says whether accelerate should hold it, because torch has GPUs and llama.cpp has none."""
    if not own_memory(device) or teacher.gguf or target.gpu_layers or not find_spec("accelerate"):
        return False
    size = compute_dtype(device).itemsize * teacher.shape.parameters
    return size < sum(gpu_room().values()) and teacher.shape.vocab == target.vocab_size


def _free(device: torch.device) -> int:
    return gpu[0] if (gpu := own_memory(device)) else 0


def _on_all_gpus() -> int:
    """accelerate fills one after another, so the fullest may hold more than its share of layers."""
    return sum(gpu_room().values()) // 2
