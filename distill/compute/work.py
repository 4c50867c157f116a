"""An estimate of what a piece of work takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """Making a draft's first weights takes this much, beside writing them."""

    memory: int
    disk: int
    gpu_memory: int = 0
    tokens: int = 0
    weights_read: int = 0
    flops: float = 0
    exact_flops: float = 0  # These run in float32.
