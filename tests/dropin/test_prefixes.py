"""Conversations that take turns get the answers that they would get alone."""

from itertools import islice

import numpy as np
import pytest

import distill
from distill.dropin.completion import Call, Served
from distill.dropin.prefixes import Prefixes

PROMPTS = [np.random.default_rng(seed).integers(5, 512, 100).tolist() for seed in range(3)]


def answer(llama, prompt):
    llama._call = Call(served=Served(0, frozenset(), False))
    tokens = list(islice(llama.generate(prompt, temp=0), 12))
    return tokens, llama.speculation.accepted, llama.speculation.prompt_tokens


@pytest.mark.parametrize(
    "target, draft", [("qwen3", "specforge.gguf"), ("qwen35", "mtp"), ("gemma4", "assistant.gguf")]
)
def test_a_restored_cache_goes_on_as_it_would_have(converted, target, draft):
    def opened():
        source = draft if draft == "mtp" else converted / draft
        return distill.Llama(converted / f"{target}.gguf", draft_model=source, draft_max=2)

    llama = opened()
    llama._prefixes = Prefixes(1 << 30)
    later = [prompt + answer(llama, prompt)[0] + [7, 8] for prompt in PROMPTS]
    for prompt in later:
        *found, read = answer(llama, prompt)
        assert found == list(answer(opened(), prompt)[:2]) and read < 32


def test_the_oldest_makes_room_within_the_limit(gguf_of):
    llama = distill.Llama(gguf_of(), verbose=False)
    llama._prefixes = prefixes = Prefixes(1 << 30)
    for prompt in PROMPTS[:2]:
        answer(llama, prompt)
    most = round(1.5 * prefixes.bytes)
    llama._prefixes = prefixes = Prefixes(most)
    read = []
    for prompt in [*PROMPTS, PROMPTS[1], PROMPTS[0]]:
        read.append(answer(llama, prompt)[2])
        assert prefixes.bytes <= most
    assert read[-2:] == [1, 100]
