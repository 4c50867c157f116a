"""Every writer keeps transformers' distributions and states."""

from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from distill.compute.linear import exact_linear
from distill.formats.samples import Role
from distill.generate import networks, on_torch, pages
from distill.generate.conversation import Script, Write
from distill.generate.on_engine import EngineWriter
from distill.llamacpp import Model
from distill.models.weights import Weights
from tests import tiny
from tests.waiting import META, NoWaiting

CPU = torch.device("cpu")
WRITERS = ["llama.cpp", "torch", "accelerate"]


@pytest.fixture
def writer_of(folder_of, gguf_of, monkeypatch, tmp_path):
    for module in (networks, pages):
        monkeypatch.setattr(module, "compute_dtype", lambda device: torch.float32)

    def make(name, kind, at_once, cells, layers=()):
        teacher = Model(gguf_of(kind))
        if name == "llama.cpp":
            return EngineWriter(teacher, 1, at_once, cells, 512, layers)
        if name == "torch":
            network = networks.OwnNetwork(Weights(folder_of(kind)), CPU, exact_linear)
        else:  # over the only two devices that every machine has
            placing = {"max_memory": {"cpu": 1_500_000}, "offload_folder": tmp_path}
            network = networks.SpreadNetwork(folder_of(kind), CPU, **placing)
            assert set(network.model.hf_device_map.values()) == {"cpu", "disk"}
        return on_torch.TorchWriter(network, teacher, at_once, cells, 512, layers)

    return make


def script(number, most, heat=1.0):
    """All share a prefix. A short and a long run of given tokens come between the turns."""
    asked, answer = Write(Role.ASKED, heat, 4, 5), Write(Role.ANSWER, heat, most, most + 1)
    given = [7, 8, 9, *[20 + number] * (4 + number)], [11, 12], list(range(30, 70))
    return Script([given[0], asked, given[1], asked, given[2], answer], 400, number, 0, True)


def written(writer, scripts):
    """Refills each place as it comes free."""
    waiting, samples = list(scripts), {}
    while len(samples) < len(scripts):
        room = writer.at_once - len(writer.live)
        samples |= writer.step(waiting[:room])
        del waiting[:room]
    return [samples[own.number] for own in scripts]


@pytest.mark.parametrize("cells", [2048, 384])
@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "llama") for name in WRITERS), ("torch", "gemma3"), ("accelerate", "falcon-40b")],
)
def test_it_keeps_transformers_distributions_and_states(writer_of, folder_of, name, kind, cells):
    """They end out of order. With few cells, some give way and are resumed."""
    turns, layers = [3, 150, 140, 9, 25], (0, 2, 3)
    scripts = [script(*own) for own in enumerate(turns)]
    samples = written(writer_of(name, kind, 3, cells, layers), scripts)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(kind))
    for n, (sample, most) in enumerate(zip(samples, turns, strict=True)):
        roles = [0] * (6 + n), [1] * 4, [0] * 2, [1] * 4, [0] * 40, [2] * most
        assert sample["role"].tolist() == list(chain(*roles))
        with torch.no_grad():
            output = model(torch.tensor([sample["token"].tolist()]), output_hidden_states=True)
        expected, taught = output.logits[0].log_softmax(1).numpy(), sample["role"] > 0
        kept = np.take_along_axis(expected, sample["top"], 1)
        assert np.abs(kept - sample["logprob"])[taught].max() < 0.03
        assert np.abs(expected.max(1) - sample["logprob"][:, 0])[taught].max() < 0.03
        states = torch.cat([output.hidden_states[layer][0] for layer in layers], 1)
        states = functional.rms_norm(states, states.shape[1:]).numpy()
        assert tiny.error(sample["features"].astype(float), states) < 0.02


@pytest.mark.parametrize("name", WRITERS[:2])
@pytest.mark.parametrize("heat", [0, 0.5])
def test_a_token_is_drawn_at_the_turns_temperature(writer_of, name, heat):
    parts = [[7, 8, 9], Write(Role.ANSWER, heat, 2, 3)]
    samples = written(writer_of(name, "llama", 64, 8192), [Script(parts, 9, n) for n in range(512)])
    row, drawn = samples[0][2], np.array([sample["token"][3] for sample in samples])
    chances = torch.tensor(row["logprob"].astype(float) / max(heat, 1e-6)).softmax(0).numpy()
    assert np.abs((drawn[:, None] == row["top"]).mean(0) - chances).max() < 0.06


@pytest.mark.parametrize("kind", ["llama", "gemma3", "falcon-40b", "gpt2"])
def test_a_burst_never_waits_and_its_work_does_not_grow_with_the_batch(folder_of, kind):
    network = networks.OwnNetwork(Weights(folder_of(kind)), META, exact_linear)
    calls = []
    for count in (2, 40):
        attention = pages.Pages(network.shape, count, META).stepping([[n] for n in range(count)])
        kinds = torch.long, torch.long, torch.bool
        steps = [torch.empty(count, 3, dtype=own, device=META) for own in kinds]
        orders = on_torch.Orders(*steps, torch.empty(count, device=META))
        is_end = torch.empty(tiny.VOCAB, dtype=torch.bool, device=META)
        with NoWaiting() as mode:
            made = on_torch.burst(network, attention, orders, is_end, (1, 2))
        assert made.drawn.shape == (count, 3)
        calls.append(mode.calls)
    assert calls[0] == calls[1] > 100
