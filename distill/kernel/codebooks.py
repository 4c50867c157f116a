"""The types IQ2 and IQ3, whose weights are signed entries of a codebook, which ggml calls a grid.

An entry gives each of its four or eight columns one of a few sizes. We look up the sizes' numbers,
add the signs as a fourth bit, and turn those into levels.
"""

from typing import Any

import numpy as np
from gguf import quants
from llvmlite import ir

from distill.kernel.blocks import (
    Four,
    Type,
    bits,
    factored,
    field,
    scale_after,
    spread_bits,
    word,
)
from distill.kernel.instructions import BYTE_OFFSET, levels
from distill.kernel.language import inline, primitive
from distill.kernel.vectors import INT32, Vector, first


def _codebook(quant: Any) -> Any:
    """Gives a function of indices. Columns 0 to 3 are in the low nibbles, and any others above."""
    quant.init_grid()
    numbers = np.searchsorted(quant.grid_map, quant.grid[0, 0])
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: numbers.shape[1]]
    entries = ir.ArrayType(INT32, len(numbers))((numbers << shifts).sum(1).tolist())

    def look_up(builder: Any, kind: Any, indices: Any) -> Any:
        name = builder.module.get_unique_name(quant.__name__)
        table = ir.GlobalVariable(builder.module, entries.type, name)
        table.initializer, table.global_constant, table.linkage = entries, True, "private"
        found = kind(None)
        for n in map(INT32, range(kind.count)):
            place = builder.gep(table, [INT32(0), builder.extract_element(indices, n)])
            found = builder.insert_element(found, builder.load(place), n)
        return found

    return primitive(first)(look_up)


def _levels(quant: Any, offset: int) -> Any:
    sizes = np.resize(quant.grid_map, 8).tolist()
    return levels([offset + sign * size for sign in (1, -1) for size in sizes])


_iq2_xxs, _iq2_xs, _iq2_s, _iq3_xxs, _iq3_s = map(
    _codebook, (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S)
)
_iq2_levels = _levels(quants.IQ2_S, BYTE_OFFSET)
_iq3_xxs_levels, _iq3_s_levels = _levels(quants.IQ3_XXS, BYTE_OFFSET), _levels(quants.IQ3_S, 16)


@inline
def _byte(block: int, n: int) -> Vector:
    return field(word(block, n // 4), n % 4 * 8, 8)


@inline
def _with_parity(signs: Vector) -> Vector:
    """Seven signs are stored, and the eighth makes their number even."""
    odd = signs ^ signs << 4
    odd ^= odd << 2
    return signs | (odd ^ odd << 1) & 128


@inline
def _iq2(entry: Vector, signs: Vector, k: int, scale: Vector, step: Vector) -> Four:
    numbers = bits(entry, k % 2 * 4, 2, 0) | spread_bits(signs, k % 2 * 4, 3)
    return factored(_iq2_levels(numbers), scale * 0.125, 2 * step + 1)


@inline
def iq2_xxs(block: int, part: int, k: int) -> Four:
    entry, rest = _iq2_xxs(_byte(block, 8 * part + k // 2)), word(block, 2 * part + 1)
    signs = _with_parity(field(rest, k // 2 * 7, 7))
    return _iq2(entry, signs, k, scale_after(block, 16), rest >> 28)


@inline
def iq2_xs(block: int, part: int, k: int) -> Four:
    both = word(block, 2 * part + k // 4) >> k // 2 % 2 * 16
    entry, signs = _iq2_xs(field(both, 0, 9)), _with_parity(field(both, 9, 7))
    step = field(_byte(block, 64 + part), k // 4 * 4, 4)
    return _iq2(entry, signs, k, scale_after(block, 18), step)


@inline
def iq2_s(block: int, part: int, k: int) -> Four:
    index = _byte(block, 4 * part + k // 2) | field(_byte(block, 64 + part), k // 2 * 2, 2) << 8
    signs, step = (
        _byte(block, 32 + 4 * part + k // 2),
        field(_byte(block, 72 + part), k // 4 * 4, 4),
    )
    return _iq2(_iq2_s(index), signs, k, scale_after(block, 20), step)


@inline
def iq3_xxs(block: int, part: int, k: int) -> Four:
    rest = word(block, 16 + part)
    signs = spread_bits(_with_parity(field(rest, k // 2 * 7, 7)), k % 2 * 4, 3)
    values = _iq3_xxs_levels(_iq3_xxs(_byte(block, 8 * part + k)) | signs)
    return factored(values, scale_after(block, 24) * 0.25, 2 * (rest >> 28) + 1)


@inline
def iq3_s(block: int, part: int, k: int) -> Four:
    index = _byte(block, 8 * part + k) | field(_byte(block, 64 + part), k, 1) << 8
    values = _iq3_s_levels(_iq3_s(index) | spread_bits(word(block, 18 + part), 4 * k, 3))
    return factored(values, scale_after(block, 27), 2 * field(word(block, 26), 4 * part, 4) + 1)


def _wide(unpack: Any, size: int, spans: int) -> Type:
    return Type(unpack, 256, size, spans, run=4, offset=BYTE_OFFSET, wide=True)


TYPES = {
    "IQ2_XXS": _wide(iq2_xxs, 66, 1),
    "IQ2_XS": _wide(iq2_xs, 74, 2),
    "IQ2_S": _wide(iq2_s, 82, 2),
    "IQ3_XXS": _wide(iq3_xxs, 98, 1),
    "IQ3_S": Type(iq3_s, 256, 110, run=4, offset=16),
}
