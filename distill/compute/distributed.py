"""Coordinates torchrun's workers. The first is the leader, which runs the pipeline.

Outside torchrun there is one worker, and every function here does the obvious.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from distill.compute.device import gpu_memory, open_device, release_memory
from distill.llamacpp import Placement
from distill.util.errors import DistillError
from distill.util.progress import silenced

Result = TypeVar("Result")

_TIMEOUT = timedelta(days=30)  # the others wait while the leader works alone
_CPU = torch.device("cpu")
_joined = False  # a caller's own process group is none of our business


def world_size() -> int:
    return distributed.get_world_size() if _joined else 1


def rank() -> int:
    return distributed.get_rank() if _joined else 0


def lead_or_follow(lead: Callable[[], Result], placement: Placement) -> Result | None:
    """Gives what `lead` returns to the leader, and None to the others once it has."""
    global _joined
    on_gpus = gpu_memory(open_device(placement))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_TIMEOUT)
    _joined = True
    try:
        if rank():
            _follow()
            return None
        result = lead()
        broadcast(None)
        _leave()
        return result
    finally:
        _joined = False


def _follow() -> None:
    with silenced():
        while order := _next_order():
            order[0](*order[1])
            release_memory()  # The leader's next stage may offload to every GPU.
    _leave()


def _leave() -> None:
    distributed.destroy_process_group()
    # gloo's threads need the GIL to free the last message, and abort if Python is ending by then.
    time.sleep(0.2)


def _next_order() -> Any:
    try:
        return broadcast(None)
    except RuntimeError:
        raise DistillError("the first worker has stopped. See its message.") from None


def run_on_all(work: Callable[..., Result], *arguments: Any, **leader_only: Any) -> Result:
    """The leader calls this to run `work` on all workers. Only its own call gets the keywords."""
    broadcast((work, arguments))
    return work(*arguments, **leader_only)


def local_world_size() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if _joined else 1


def share_of(placement: Placement) -> Placement:
    """Workers on one machine divide its cores."""
    return replace(placement, threads=max(placement.threads // local_world_size(), 1))


def broadcast(value: Result, source: int = 0) -> Result:
    """Gives one worker's `value` to all, by default the leader's."""
    box = [value]
    if _joined:
        distributed.broadcast_object_list(box, src=source, device=_CPU)
    return box[0]


def all_gather(value: Result) -> list[Result]:
    """Gives each worker's `value`, by rank, once all have got here."""
    values = [value] * world_size()
    if _joined:
        distributed.all_gather_object(values, value)
    return values


def send(tensor: Tensor, worker: int) -> None:
    distributed.send(tensor.contiguous(), worker)


def receive(into: Tensor, worker: int) -> None:
    distributed.recv(into, worker)


def all_reduce_mean(tensor: Tensor) -> None:
    if _joined:
        distributed.all_reduce(tensor)
        tensor /= world_size()


def own_rows(count: int) -> slice:
    """Gives this worker's rows of a tensor that FSDP has sharded."""
    each = -(-count // world_size())
    return slice(min(rank() * each, count), min((rank() + 1) * each, count))
