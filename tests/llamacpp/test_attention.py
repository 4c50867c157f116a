"""Our attention against float64, and against itself in other batches."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from tests.llamacpp.graph import Graph, call

pytestmark = pytest.mark.usefixtures("every_cache")


def slopes(heads, max_bias):
    """ALiBi's, as ggml's own softmax applies them."""
    graph = Graph()
    scores, mask = np.zeros((heads, 1, 2), "f4"), np.array([[0, -30]], "f4")
    node = graph.op("soft_max_ext", graph.tensor(scores), graph.tensor(mask), 1.0, max_bias)
    near, far = np.split(graph.compute(node, 1)[0].astype(float), 2, -1)
    return np.log(near / far) / 30


class Problem:
    """Any token may see any of the cells."""

    def __init__(
        self, rng, tokens, kv_heads, group, widths, sharpness, size, cap, alibi, sinks, cache
    ):
        self.cache = cache if widths[0] % 32 == 0 else Type.F16
        self.q = rng.normal(0, sharpness, (kv_heads * group, tokens, widths[0])).astype("f4")
        self.k = rng.normal(0, 1, (kv_heads, 256, widths[0])).astype("f2")
        self.v = (rng.uniform(-1, 1, (kv_heads, 256, widths[1])) * size).astype("f2")
        seen = rng.random((tokens, 256)) < rng.random((tokens, 1)) ** 3
        seen[np.arange(tokens), rng.integers(256, size=tokens)] = True
        distances = -rng.integers(30, size=seen.shape) * bool(alibi)
        self.mask = np.where(seen, distances, -np.inf).astype("f2")
        self.sinks = rng.normal(0, 2, len(self.q)).astype("f4") if sinks else None
        self.scale, self.cap, self.alibi, self.group = widths[0] ** -0.5, cap, alibi, group

    def solve(self, kind, threads, tokens=slice(None), cells=slice(None)):
        graph = Graph()
        q, mask = map(graph.tensor, (self.q[:, tokens], self.mask[tokens][:, cells]))
        k, v = (
            graph.tensor(self.stored(x[:, cells]), self.cache, x.shape[-1])
            for x in (self.k, self.v)
        )
        node = graph.op("flash_attn_ext", q, k, v, mask, self.scale, self.alibi, self.cap)
        if self.sinks is not None:
            call("ggml_flash_attn_ext_add_sinks", node, graph.tensor(self.sinks))
        return graph.compute(node, threads, kind)[0]

    def stored(self, x):
        return gguf.quantize(x.astype("f4"), self.cache).view(np.uint8)

    def exact(self):
        k, v = (gguf.dequantize(self.stored(x), self.cache) for x in (self.k, self.v))
        k, v = (x.astype(float).repeat(self.group, 0) for x in (k, v))
        scores = self.q @ k.transpose(0, 2, 1) * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores += self.mask * slopes(len(self.q), self.alibi)
        sinks = np.full(len(self.q), -np.inf) if self.sinks is None else self.sinks
        scores = np.dstack([scores, np.broadcast_to(sinks[:, None], scores.shape[:2])])
        return (softmax(scores, -1)[..., :-1] @ v).transpose(1, 0, 2)


problems = st.builds(
    Problem,
    rng=st.integers(0, 1 << 30).map(np.random.default_rng),
    tokens=st.integers(1, 70),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    widths=st.sampled_from([(16, 16), (64, 64), (80, 80), (192, 128), (576, 512)]),
    sharpness=st.sampled_from([0, 1, 30]),
    size=st.sampled_from([1e-4, 1, 65000]),
    cap=st.sampled_from([0.0, 5.0]),
    alibi=st.sampled_from([0.0, 8.0]),
    sinks=st.booleans(),
    cache=st.sampled_from([Type.F16, Type.F16, Type.Q8_0, Type.Q4_0]),
)


@given(problems, st.integers(1, 8))
def test_it_gives_the_float_result(kind, problem, threads):
    error = np.abs(problem.solve(kind, threads) - problem.exact()).max()
    assert error < 1e-4 * float(problem.v.max())


@given(problems, st.integers(1, 8), st.permutations(range(256)))
def test_bits_depend_on_neither_the_batch_nor_the_order_of_cells(kind, problem, threads, order):
    together = problem.solve(kind, 1)
    assert np.array_equal(problem.solve(kind, threads, cells=order), together)
    assert np.array_equal(problem.solve(kind, threads, tokens=slice(-1, None)), together[-1:])
