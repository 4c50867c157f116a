"""Heads read the layers that llama.cpp hides, through its graph callback."""

import json

import numpy as np
import pytest
import torch
import transformers

import distill
from distill.llamacpp import Layout, Model, feed_each, kernel
from distill.llamacpp.contexts import Context, open_slot, slots_of
from tests import tiny

HIDDEN = ["qwen2", "gemma3", "smollm3", "falcon-7b", "gpt2"]


def hidden_states(folder, tokens, layers):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[layer][0] for layer in layers], 1).numpy()


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("apart", [False, True])
def test_each_sequence_gets_transformers_states(folder_of, gguf_of, kind, apart):
    model = Model(gguf_of(kind))
    layers = [1, model.file.depth - 1]
    slots = slots_of(Context(model, 64, 2, Layout(4, 192, apart, shows_layers=True)))
    slots[0].context.taps.watch(layers)
    texts = {slots[n]: tiny.TOKENS[n : n + 9] for n in (0, 3, 2, 1)}
    del texts[slots[2]]  # llama.cpp splits a pass at a gap, where each has a cache of its own.
    feed_each({slot: text[:8] for slot, text in texts.items()})
    feed_each({slot: text[8:] for slot, text in texts.items()})
    for slot, text in texts.items():
        expected = hidden_states(folder_of(kind), text, layers)
        assert tiny.error(slot.states.at(layers, 0, 9), expected) < 0.02


@pytest.mark.skipif(not kernel.in_use(), reason="needs our kernel")
def test_the_kernel_still_gets_every_node(gguf_of):
    logits = []
    for own_kernel, shows in ((True, False), (True, True), (False, False)):
        model = Model(gguf_of("qwen2", quant="Q8_0"), own_kernel=own_kernel)
        slot = open_slot(model, 64, 2, shows_layers=shows)
        slot.context.taps.watch([1] * shows)
        logits.append(slot.feed(tiny.TOKENS[:20], 20).copy())
    assert np.array_equal(logits[0], logits[1]) and not np.array_equal(logits[1], logits[2])


def test_a_layer_that_is_not_shown_is_refused(gguf_of):
    model = Model(gguf_of("qwen2"))
    for shows, layer in ((False, 1), (True, 0)):
        with pytest.raises(distill.DistillError, match="does not give the hidden states"):
            open_slot(model, 64, 1, shows_layers=shows).context.taps.watch([layer])


@pytest.mark.parametrize("method, kind", [("eagle3", "qwen2"), ("dspark", "gemma3")])
def test_a_run_says_that_only_our_decoder_runs_its_head(
    gguf_of, tmp_path, few_prompts, command, method, kind
):
    target, flags = gguf_of(kind), ["--tokens", "2k", "--prompts", few_prompts]
    code, shown, _ = command(
        "run", "--teacher", target, "--method", method, "--out", tmp_path / "r", *flags
    )
    assert code == 0 and "Only our decoder runs it" in " ".join(shown.split())
    own = json.loads((tmp_path / "r/report.json").read_text())["drafts"][0]
    assert list(own["commands"]) == ["draftsmith"] and own["agreement"] > 0
    (problem,) = distill.check_draft(target, tmp_path / "r")["problems"]
    assert f"layers of a {kind} model" in problem

    asked = {"prompt": tiny.TOKENS[:40], "temperature": 0, "max_tokens": 24}
    expected = distill.Llama(target, verbose=False)(**asked)["choices"]
    counts = []
    for rows in (16, 512):  # The callback sees each part of a batch apart.
        options = {"draft_max": 2, "n_ubatch": rows, "verbose": False}
        llama = distill.Llama(target, draft_model=tmp_path / "r", **options)
        assert llama(**asked)["choices"] == expected
        counts.append(llama._lent.states.at([1], 0, 40))
    assert counts[0].all() and tiny.error(*counts) < 0.01
