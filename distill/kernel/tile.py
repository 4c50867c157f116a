"""The tiling loop, which multiplies a panel of ROWS rows by a group of tokens.

Each part of the weights is unpacked once for the whole group. Every token takes the same steps in
the same order, so its result does not depend on the group that it is in.
"""

from typing import Any

from numba import float32, int32

from distill.kernel.blocks import PART, Four, Type
from distill.kernel.inputs import STRIPE, STRIPE_BYTES, correction_at, scale_at
from distill.kernel.instructions import add_dots, add_wide_dots, scaled
from distill.kernel.language import inline, unrolled
from distill.kernel.layout import LARGEST_GROUP
from distill.kernel.memory import LINE, divide_up, load, local, opaque, prefetch, store
from distill.kernel.vectors import ROWS, RowFloats, RowInts, Vector, as_floats, fma, splat

SUMS = 4 * ROWS  # bytes for each token
BYTES_AHEAD = 12288  # With much less, memory stands idle at times.
_SPANS = 2 * STRIPE


@inline
def _four(kind: Type, stripe: int, part: int, k: int) -> Four:
    """A caller uses only some of it, and the rest is compiled away."""
    per_block = kind.columns // PART
    return kind.unpack(stripe + part // per_block * kind.size * ROWS, part % per_block, k)


@inline
def _span_dots(values: Any, count: int, wide: bool, dots: Vector, start: int, fours: int) -> Vector:
    for n in unrolled(count):
        weights, inputs = values[start + n], splat(RowInts, load(int32, fours + 4 * (start + n)))
        dots = add_wide_dots(dots, weights, inputs) if wide else add_dots(dots, weights, inputs)
    return dots


@inline
def _add_part(
    kind: Type, weights: int, part: int, inputs: int, tokens: int, runs: Any, sums: int
) -> None:
    values, factors = local(RowInts, 8), local(RowInts, 2)
    for k in unrolled(8):
        four = _four(kind, weights, part, k)
        values[k], factors[k // 4] = four.values, four.factor
    first = _four(kind, weights, part, 0)
    minimum = as_floats(first.minimum) * first.minimum_scale
    for token in range(tokens):
        own = inputs + token * STRIPE_BYTES
        run = runs[token] if part % kind.run else splat(RowInts, 0)
        for span in unrolled(kind.spans):
            dots = splat(RowInts, load(int32, correction_at(own, part, span)) if kind.offset else 0)
            dots = _span_dots(values, 8 // kind.spans, kind.wide, dots, 4 * span, own + part * PART)
            run += dots * factors[span] if kind.wide else scaled(dots, factors[span])
        if (part + 1) % kind.run:
            runs[token] = run
        else:
            place = sums + token * SUMS
            own_scale = load(float32, scale_at(own, part + 1 - kind.run))
            total = fma(as_floats(run) * first.scale, own_scale, load(RowFloats, place))
            for span in unrolled(kind.spans if kind.has_minimum and kind.columns == PART else 0):
                total = fma(minimum, load(float32, correction_at(own, part, span)), total)
            store(place, total)


@inline
def _add_minimums(kind: Type, weights: int, inputs: int, tokens: int, sums: int) -> None:
    """Takes a stripe that is one block, whose minimums share a scale."""
    minimums, scale = local(RowFloats, _SPANS), _four(kind, weights, 0, 0).minimum_scale
    for n in unrolled(STRIPE * kind.spans):
        minimums[n] = as_floats(_four(kind, weights, n // kind.spans, n % kind.spans * 4).minimum)
    for token in range(tokens):
        total, place = splat(RowFloats, 0), sums + token * SUMS
        for n in unrolled(STRIPE * kind.spans):
            at = correction_at(inputs + token * STRIPE_BYTES, n // kind.spans, n % kind.spans)
            total = fma(minimums[n], load(float32, at), total)
        store(place, fma(total, scale, load(RowFloats, place)))


@inline
def _prefetch_part(weights: int, part: int, size: int) -> None:
    for n in unrolled(divide_up(size, LINE)):
        byte = (divide_up(part * size, LINE) + n) * LINE
        if byte < (part + 1) * size:
            prefetch(weights + BYTES_AHEAD + byte)


@inline
def tile(kind: Type, panel: int, columns: int, inputs: int, tokens: int, sums: int) -> None:
    runs, part_bytes = local(RowInts, LARGEST_GROUP), kind.size * ROWS * PART // kind.columns
    if tokens < 1:  # LLVM then tests for that nowhere else.
        return
    for token in range(tokens):
        store(sums + token * SUMS, splat(RowFloats, 0))
    for start in range(0, columns // PART, STRIPE):
        parts = columns // PART - start if kind.columns == PART else STRIPE
        for part in unrolled(STRIPE):
            if part < parts:
                panel = opaque(panel)  # Reading a word again is cheaper than keeping it.
                _prefetch_part(panel, part, part_bytes)
                _add_part(kind, panel, part, inputs, tokens, runs, sums)
        if kind.has_minimum and kind.columns > PART:
            _add_minimums(kind, opaque(panel), inputs, tokens, sums)
        panel += STRIPE * part_bytes
        inputs += tokens * STRIPE_BYTES
