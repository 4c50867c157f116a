"""Fitting a model into GPUs that are only described."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distill
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.devices.fitting import SPARE, Needs, fitted
from distill.llamacpp.devices.offload import Offload

ALL = Offload(-1)


def needs(file):
    return Needs(file, 512, ALL.ggml_cache_type)


@pytest.mark.parametrize("kind", ["llama", "qwen3-moe"])
@given(
    room=st.lists(st.integers(0, 12 << 20), min_size=1, max_size=3), beside=st.integers(0, 10**6)
)
def test_what_is_offloaded_fits_each_gpu(gguf_of, kind, room, beside):
    file, free = GGUFFile(gguf_of(kind)), [SPARE + each for each in room]
    found = fitted(ALL, needs(file), free, beside)
    left = room - needs(file).on_each(found, free)
    assert left.min() >= 0 and (left.max() >= beside or not found.layers)


def test_experts_leave_before_layers_do(gguf_of):
    file = GGUFFile(gguf_of("qwen3-moe"))
    whole, experts = needs(file).on_each(ALL, [1]).sum(), needs(file).experts
    lacking = [0, 1, experts[0] + 1, experts.sum() + 1]
    found = [fitted(ALL, needs(file), [SPARE + int(np.ceil(whole - n))], 0) for n in lacking]
    assert found == [ALL, Offload(-1, 1), Offload(-1, 2), Offload(file.depth, file.depth)]


@pytest.mark.parametrize("option", [{"cache_type": "q3"}, {"n_cpu_moe": -2}])
def test_a_bad_option_is_named(gguf_of, option):
    with pytest.raises(distill.DistillError, match=next(iter(option)).replace("_", "-")):
        distill.evaluate(gguf_of(), ["lookup"], **option)


def test_a_quantised_cache_runs_on_the_cpu_or_says_why_not(gguf_of, few_prompts):
    options = {"prompts": few_prompts, "max_tokens": 9, "cache_type": "q8_0"}
    (draft,) = distill.evaluate(gguf_of(head_dim=32), ["lookup"], **options)["drafts"]
    assert draft["commands"]["llama-server"].endswith("-ctk q8_0 -ctv q8_0")
    with pytest.raises(distill.DistillError, match=r"does not divide.*--cache-type"):
        distill.evaluate(gguf_of(head_dim=16), ["lookup"], **options)
