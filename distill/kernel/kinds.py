"""These are the instruction sets that the kernel can be compiled for."""

from typing import NamedTuple

SWITCH = "DISTILL_KERNEL"


class Kind(NamedTuple):
    features: tuple[str, ...]  # in LLVM's names
    cpu: str  # LLVM orders the instructions for this one.
    lanes: int  # floats in a vector
    registers: int  # So many vectors fit in them.
    rows: int  # of a panel of packed weights


_AVX2 = "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_AVX512 = *_AVX2, "prfchw", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"

KINDS = {  # The best comes first.
    "vnni": Kind((*_AVX512, "avx512vnni"), "x86-64-v4", 16, 32, 32),
    "avx512": Kind(_AVX512, "x86-64-v4", 16, 32, 32),
    "avx2-vnni": Kind((*_AVX2, "avxvnni"), "x86-64-v3", 8, 16, 8),
    "avx2": Kind(_AVX2, "x86-64-v3", 8, 16, 8),
    "neon": Kind(("dotprod",), "generic", 8, 16, 8),  # A vector takes two of its registers.
}
