"""Shards a transformers model over the workers with FSDP2. The model knows nothing of it."""

import torch
from torch import Tensor, nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from distill.compute import distributed


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def recompute_activations(model: nn.Module, wanted: bool) -> None:
    """The model must have activation checkpointing enabled."""
    for block in blocks_of(model):
        block.training = wanted  # for the block alone: `train()` would also turn dropout on


def shard(body: nn.Module, device: torch.device) -> None:
    """The blocks are sharded. The frozen tables and the last norm stay whole in every worker."""
    mesh = init_device_mesh(device.type, (distributed.world_size(),))
    blocks = blocks_of(body)
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(body, mesh=mesh, ignored_params={*body.parameters()} - {*blocks.parameters()})


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    """Gives this worker's shard, which shares the tensor's memory."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All workers must ask for the same tensors in the same order."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
