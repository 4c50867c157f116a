"""What the engine expects its cache to take, against what llama.cpp says that it took."""

import re

import pytest

from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.bindings import library
from distill.llamacpp.devices import placement
from distill.llamacpp.devices.fitting import Needs
from distill.llamacpp.devices.offload import Offload
from tests import odd
from tests.engines import opened


def cache_of(monkeypatch, path, draft, **config):
    """Gives the engine, and the MiB of its cache in llama.cpp's log."""
    lines = []
    monkeypatch.setattr(library._logger.logger, "level", 1)
    monkeypatch.setattr(library._logger, "llama_log_callback", lambda _, t, __: lines.append(t))
    engine = opened(path, draft, **config)
    return engine, sum(map(float, re.findall(rb"(?:KV|RS) buffer size = +(\S+)", b"".join(lines))))


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.parametrize("kind", ["qwen3", "gemma4", "mimo2", "qwen35"])
def test_the_estimate_is_near_what_llama_cpp_takes(converted, monkeypatch, kind, parallel, draft):
    path = converted / f"{kind}.gguf"
    engine, taken = cache_of(monkeypatch, path, draft, context=8192, parallel=parallel)
    needs = Needs(GGUFFile(path), 8192, Offload(0).ggml_cache_type, engine.context.layout)
    depth = GGUFFile(path).depth  # Any multi-token heads come after, and were not loaded.
    assert needs.cache[:depth].sum() / 2**20 == pytest.approx(taken, 0.1)


def test_a_layer_with_a_window_does_not_grow_with_the_context(gguf_of, tmp_path, monkeypatch):
    def growth(path):
        small, large = (cache_of(monkeypatch, path, "lookup", context=n)[1] for n in (4096, 8192))
        return large - small

    plain = gguf_of(num_hidden_layers=4)
    half_windowed = odd.sliding(plain, tmp_path / "m.gguf")
    assert growth(half_windowed) == pytest.approx(growth(plain) / 2, 0.01) and growth(plain) > 1


def test_the_default_context_is_the_models_own_or_as_much_as_fits(gguf_of, monkeypatch):
    path = gguf_of(max_position_embeddings=32768)
    engine, whole = cache_of(monkeypatch, path, None)
    assert engine.context.size == 32768
    monkeypatch.setattr(placement, "free_memory", lambda: int(whole * 2**20))
    engine, taken = cache_of(monkeypatch, path, None)
    assert engine.context.size > 4096 and 0.35 * whole < taken <= whole / 2
