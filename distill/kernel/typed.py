"""The code that is compiled for each quantisation type."""

from typing import Any

from numba import int64, types

from distill.kernel import inputs, packing
from distill.kernel import tile as tiling
from distill.kernel.quants import TYPES
from distill.kernel.team import OPERATION


def entries(name: str) -> dict[Any, Any]:
    kind = TYPES[name]

    def pack(node: int, thread: int, threads: int, job: int) -> None:
        packing.pack(kind.size, kind.scale_is_last, thread, threads, job)

    def quantise(x: int, columns: int, to: int, tokens: int) -> None:
        inputs.quantise(kind.spans, kind.run, kind.offset, kind.has_minimum, x, columns, to, tokens)

    def tile(panel: int, columns: int, inputs: int, tokens: int, sums: int) -> None:
        tiling.tile(kind, panel, columns, inputs, tokens, sums)

    return {pack: OPERATION, quantise: types.void(*[int64] * 4), tile: types.void(*[int64] * 5)}
