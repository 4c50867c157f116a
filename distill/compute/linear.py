"""Multiplies matrices for inference, in the fastest form that this machine has."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.device import compute_dtype, is_cpu, seconds_per_call
from distill.util.timed_choices import remembered

Linear = Callable[[Tensor], Tensor]  # [rows, in] -> [rows, out], float32 both
MakeLinear = Callable[[Tensor, Tensor | None], Linear]

_MIX = 64
_ROWS = 120  # in a usual batch


def exact_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: functional.linear(x, weight, bias)


def differentiable_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Multiplies in bfloat16 where the hardware has it."""
    dtype = compute_dtype(weight.device)
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    return lambda x: functional.linear(x.to(dtype), weight, bias).float()


def bfloat16_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    weight = weight.bfloat16()
    bias = None if bias is None else bias.bfloat16()
    if is_cpu(weight.device) and compute_dtype(weight.device) == torch.bfloat16:
        # Otherwise oneDNN lays the weights out again in every call, which takes a third of it.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS)
        multiply = torch.ops.mkldnn._linear_pointwise
        return lambda x: multiply(x.bfloat16(), packed, bias, "none", [], "").float()
    return lambda x: functional.linear(x.bfloat16(), weight, bias).float()


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Multiplies in 8 bits, at about twice float32's speed on AVX2.

    Activations have outlier channels that would take all of the 7 bits that the kernel gives them.
    An orthogonal mix of each 64 channels, undone in the weights, spreads them out first.
    """
    if weight.shape[1] % _MIX or not weight.isfinite().all():  # Integers have no NaN.
        return exact_linear(weight, bias)
    mixed = _mix(weight)
    scales = mixed.norm(torch.inf, 1).clamp_min(1e-12).double() / 127
    with warnings.catch_warnings(action="ignore"):  # torch deprecates quantised tensors
        zeros = torch.zeros(len(scales), dtype=torch.long)
        integers = torch.quantize_per_channel(mixed, scales, zeros, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(integers, None)

    def apply(x: Tensor) -> Tensor:
        x = _mix(x)
        # The kernel has one scale for all rows. It refuses a NaN, which the peak carries past it.
        peak = x.abs().amax(1, keepdim=True).clamp_min_(1e-12)
        x = x.div_(peak).nan_to_num_()
        y: Tensor = torch.ops.quantized.linear_dynamic(x, packed, True).mul_(peak)
        return y if bias is None else y.add_(bias)

    return apply


# Stored choices hash these names, so they must never change.
PRECISIONS: dict[MakeLinear, str] = {
    exact_linear: "float32",
    bfloat16_linear: "bfloat16",
    int8_linear: "int8",
}


@cache
def fastest_linear(device: torch.device) -> MakeLinear:
    floats = bfloat16_linear if compute_dtype(device) == torch.bfloat16 else exact_linear
    if not is_cpu(device):
        return floats
    weight = torch.ones(2048, 1024)
    x = torch.ones(64, 1024)
    try:
        as_floats = floats(weight, None)
        as_integers = int8_linear(weight, None)
        gain = seconds_per_call(lambda: as_floats(x)) / seconds_per_call(lambda: as_integers(x))
    except (RuntimeError, AttributeError):  # a build without quantised kernels
        return floats
    return (floats, int8_linear)[remembered("products", ["floats", "int8"], lambda: gain > 1.2)]


def weight_bytes(device: torch.device) -> int:
    """Gives the size of one weight in the form that `fastest_linear` keeps."""
    return 1 if fastest_linear(device) is int8_linear else compute_dtype(device).itemsize


def _mix(x: Tensor) -> Tensor:
    return (x.reshape(-1, _MIX) @ _hadamard()).view(x.shape)


@cache
def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < _MIX:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / _MIX**0.5
