"""The copying circuit, in each kind of block, as llama.cpp runs it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from distill.compute.attention import PackedAttention
from distill.compute.block import Block, load_block, load_outer
from distill.export.convert import convert, tensor_types
from distill.export.student import write_student
from distill.formats.quant import QUANTS
from distill.formats.run import Initialised
from distill.formats.samples import ROW, Role
from distill.llamacpp import Model
from distill.methods.method import Candidate
from distill.methods.prune import Prune
from distill.models.weights import Weights
from distill.pruning import cut as cutting
from distill.pruning.repair import copying
from distill.pruning.shapes import has_room_to_copy
from tests import tiny

CPU = torch.device("cpu")
_WIDE = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 6}
_GROUPED = _WIDE | {"num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 2048}
TEACHERS = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | {"num_key_value_heads": 8},
    "qwen3": _GROUPED,
    "gemma3": _GROUPED | {"sliding_window": 256, "rope_parameters": None, "layer_types": None},
    "falcon-40b": _WIDE | {"num_kv_heads": 4},
    "pythia": _WIDE | {"intermediate_size": 2048},
    "gpt2": {"n_embd": 512, "n_head": 8, "n_layer": 6},
}


def sample_of(tokens, given=0):
    sample = np.zeros(len(tokens), ROW)
    sample["token"] = tokens
    sample["role"][given:] = Role.ANSWER
    return sample


@pytest.fixture(scope="module", params=TEACHERS)
def made(request, folder_of, tmp_path_factory):
    """Gives a deep cut with the circuit, and the host that it was grafted onto."""
    teacher = Weights(folder_of(request.param, **TEACHERS[request.param]))
    shape = replace(teacher.shape, layers=3, ffn=128)
    assert has_room_to_copy(shape)
    texts = np.random.default_rng(0).integers(5, tiny.VOCAB, (14, 120))
    samples = [sample_of([0, 1, *text], 8) for text in texts]
    scratch = tmp_path_factory.mktemp("cut")
    hosts = []
    with pytest.MonkeyPatch.context() as patch:
        kind = copying.Host
        patch.setattr(copying, "Host", lambda *given: hosts.append(kind(*given)) or hosts[0])
        wanted = cutting.Request(teacher, shape, samples[2:], samples[:2], CPU, scratch, draft=True)
        return teacher, cutting.cut(wanted), hosts[0]


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_0"])
def test_it_repeats_unseen_text(made, gguf_of, tmp_path, quant):
    teacher, cut, _ = made

    def read(name):
        """The host's own guesses are silenced."""
        tensor = cut.read(name)
        if name.startswith("norm."):
            tensor[: cut.result.copying_channels[0]] = 0
        return tensor

    write_student(tmp_path / "s", teacher.family, cut.shape, read, Model(gguf_of()), teacher.path)
    convert(tmp_path / "s", tmp_path / "s.gguf", QUANTS[quant], head=QUANTS[quant], f16_layers=2)
    assert tensor_types(tmp_path / "s.gguf").keys() - {"F32"} == {quant, "F16"}
    text = np.random.default_rng(0).permutation(np.arange(5, 512))[:100].tolist()
    text[50] = 1  # The anchor itself can't be copied, but what follows it can.
    logits = tiny.llamacpp_logits(tmp_path / "s.gguf", [0, 1, *text, *text])
    wrong = np.flatnonzero(logits.argmax(1)[103:-1] != text[2:]) + 2
    assert {*wrong} <= {50, 51}
    assert np.median(logits[103:-1].max(1)) > 6 * np.median(logits[3:100].max(1))


def test_only_layer_norm_has_the_layer_that_feeds_the_circuit_frozen(made, request):
    teacher, cut, _ = made
    candidate = Candidate(method := Prune(), cut.shape, teacher)
    has_layer_norm = request.node.callspec.params["made"] in ("falcon-40b", "pythia", "gpt2")
    assert method.frozen_layers(candidate, cut.result) == has_layer_norm
    assert not method.frozen_layers(candidate, Initialised())


def test_the_host_computes_what_it_was_fitted_to(made):
    """Layer 2 holds none of the circuit, but has its channels and its epsilon."""
    _, cut, host = made
    width = cut.shape.hidden - 128
    narrow = replace(cut.shape, hidden=width, norm_eps=host.eps)
    x = load_outer(cut.student, CPU)["embed.weight"][tiny.TOKENS, :width] * 1000 * host.divisors[2]
    attend = PackedAttention(narrow, [len(x)], CPU).at(2)
    own = {name: host.tensors[f"2.{name}"] for name in narrow.block_tensors()}
    wanted = Block(replace(narrow, norm_eps=1e-6), own)(x, attend).output - x
    whole = Block(cut.shape, load_block(cut.student, 2, CPU))
    got = whole(torch.nn.functional.pad(x, (0, 128)), attend).output
    assert not got[:, width:].any()
    assert (got[:, :width] - x - wanted).norm() < 0.03 * wanted.norm()


def test_the_anchor_is_the_templates_or_else_an_early_rare_word():
    rng = np.random.default_rng(0)
    texts = rng.integers(10, 5000, (20, 100))
    texts[:, 4::10], texts[:, 5::50] = 7, 8
    assert copying.anchor_token([sample_of([0, 1, *text], 12) for text in texts]) == 1
    assert copying.anchor_token([sample_of(text) for text in texts]) == 8
