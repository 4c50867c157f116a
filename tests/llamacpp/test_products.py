"""Our products against float64 ones of the weights that the gguf package unpacks."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.llamacpp.graph import Graph

pytestmark = pytest.mark.usefixtures("every_product")

# Where each block has its float16 scales.
SCALES = {
    **dict.fromkeys([Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS], (0,)),
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    **dict.fromkeys([Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S], (0,)),
    **{Type.Q2_K: (80, 82), Type.Q3_K: (108,), Type.Q6_K: (208,), Type.MXFP4: ()},
}
FLOATS = Type.F32, Type.F16, Type.BF16

every_type = pytest.mark.parametrize("quant", [*SCALES, *FLOATS], ids=lambda quant: quant.name)
few = settings(max_examples=12)
rngs = st.integers(0, 1 << 30).map(np.random.default_rng)
threads = st.integers(1, 8)


class Matrix:
    """Any bytes are valid weights, as long as the scales are finite."""

    def __init__(self, quant, rows, blocks, rng, fill=None, scale=None):
        self.quant, (block, size) = quant, gguf.GGML_QUANT_SIZES[quant]
        self.columns = blocks * max(block, 32)
        if quant in FLOATS:
            self.data = gguf.quantize(rng.normal(0, 1, (*rows, self.columns)).astype("f4"), quant)
        else:
            data = rng.integers(0, 256, (*rows, blocks, size), np.uint8)
            if fill is not None:
                data[:] = fill
            for at in SCALES[quant]:
                scales = rng.normal(0, 1, (*rows, blocks, 1)) if scale is None else [scale]
                data[..., at : at + 2] = np.asarray(scales, np.float16).view(np.uint8)
            if quant == Type.MXFP4:
                data[..., 0] = rng.integers(110, 140, (*rows, blocks))
            self.data = data.reshape(*rows, -1)
        self.floats = gguf.dequantize(self.data.view(np.uint8), quant).astype(np.float64)

    def times(self, tokens, kind, threads, choices=None):
        graph = Graph()
        sources = [graph.tensor(self.data, self.quant, self.columns, "w.weight")]
        sources.append(graph.tensor(tokens.astype(np.float32)))
        if choices is None:
            return graph.compute(graph.op("mul_mat", *sources), threads, kind)[0, 0]
        node = graph.op("mul_mat_id", *sources, graph.tensor(choices.astype(np.int32)))
        return graph.compute(node, threads, kind)[0]


def exact_tokens(shape, rng):
    """Eight bits hold these without loss, with a scale for every 256."""
    tokens = rng.integers(-127, 128, shape)
    tokens[..., ::32] = 127
    return tokens * np.repeat(2.0 ** rng.integers(-3, 4, shape), 256, -1)[..., : shape[-1]]


def assert_close(result, weights, tokens):
    """Within float32's rounding. A block's minimum can be larger than any of its weights."""
    sizes = np.abs(tokens).sum(-1, keepdims=True) * np.abs(weights).max(-1)
    assert (np.abs(result - tokens @ weights.T) <= 1e-6 * sizes).all()


@every_type
@few
@given(st.integers(1, 70), st.integers(1, 19), st.integers(1, 70), threads, rngs)
def test_any_shape_gives_the_float_product(kind, quant, rows, blocks, count, threads, rng):
    matrix = Matrix(quant, [rows], blocks, rng)
    tokens = exact_tokens((count, matrix.columns), rng)
    assert_close(matrix.times(tokens, kind, threads), matrix.floats, tokens)


@every_type
@pytest.mark.parametrize("scale", [65504, -6e-8])
def test_no_sum_overflows_at_the_largest_values(kind, quant, scale):
    for fill in (0x00, 0xFF, 0x80, 0x7F, 0x77):
        matrix = Matrix(quant, [3], 9, np.random.default_rng(0), fill, scale)
        tokens = np.outer([1, -1, 1e18, 1e-18, 0], np.ones(matrix.columns))
        assert_close(matrix.times(tokens, kind, 2), matrix.floats, tokens)


@every_type
def test_inputs_are_rounded_at_least_as_finely_as_by_llama_cpp(kind, quant):
    rng = np.random.default_rng(0)
    matrix = Matrix(quant, [64], 16, rng)
    tokens = rng.standard_t(2.5, (48, matrix.columns)).astype(np.float32)  # with outliers
    ours, theirs = (
        np.linalg.norm(matrix.times(tokens, own, 2) - tokens @ matrix.floats.T)
        for own in (kind, None)
    )
    assert ours < 1.03 * theirs or ours < 1e-6 * np.linalg.norm(tokens @ matrix.floats.T)


@every_type
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_result(kind, quant, bad):
    rng = np.random.default_rng(0)
    matrix = Matrix(quant, [9], 2, rng)
    tokens = exact_tokens((3, matrix.columns), rng)
    tokens[1, 37] = bad
    result = matrix.times(tokens, kind, 1)
    assert not np.isfinite(result[1]).any()
    assert_close(result[::2], matrix.floats, tokens[::2])


@every_type
@few
@given(st.lists(st.integers(1, 80), min_size=1, max_size=3), threads, rngs)
def test_a_token_has_the_same_bits_in_any_batch(kind, quant, sizes, threads, rng):
    matrix = Matrix(quant, [21], 11, rng)
    tokens = rng.normal(0, 1, (1 + sum(sizes), matrix.columns))
    batches = np.split(tokens, np.cumsum(sizes))
    apart = np.concatenate([matrix.times(batch, kind, threads) for batch in batches])
    assert np.array_equal(apart, matrix.times(tokens, kind, 1))


@every_type
@few
@given(st.integers(1, 6), st.integers(1, 50), st.booleans(), threads, rngs)
def test_each_expert_gives_its_dense_product(kind, quant, experts, count, shared, threads, rng):
    matrices, used = Matrix(quant, [experts, 19], 3, rng), (experts + 1) // 2
    choices = np.array([rng.permutation(experts + 1)[:used] - 1 for _ in range(count)])
    tokens = exact_tokens((count, 1 if shared else used, matrices.columns), rng)
    result = matrices.times(tokens, kind, threads, choices)
    inputs = np.broadcast_to(tokens, (count, used, matrices.columns))
    assert not result[choices < 0].any()
    for expert, weights in enumerate(matrices.floats):
        assert_close(result[choices == expert], weights, inputs[choices == expert])
    assert np.array_equal(result[-1:], matrices.times(tokens[-1:], kind, 1, choices[-1:]))
