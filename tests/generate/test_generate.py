import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFValue, GGUFValueType
from scipy.special import log_softmax

from distill import DistillError
from distill.compute.linear import bfloat16_linear, exact_linear, int8_linear
from distill.data.prompts import Prompt
from distill.export.cached import as_gguf
from distill.export.tokenizer import load_vocabulary, vocabulary_keys
from distill.formats.cache import Cache, Role
from distill.generate import engines, kv, spread
from distill.generate.batch import write_batch
from distill.generate.conversation import Write
from distill.generate.generate import fill_cache
from distill.generate.writers import writer_for
from distill.llamacpp import Model, place
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance
from tests import tiny

CPU = torch.device("cpu")
ENGINES = ["llama.cpp", "torch", "torch with the accelerators' cache", "accelerate"]


@pytest.fixture
def spread_engine(folder_of, monkeypatch, tmp_path):
    """Over the only two devices that every machine has: memory and disk."""
    monkeypatch.setattr(spread, "compute_dtype", lambda device: torch.float32)

    def make(kind, layers=()):
        placing = {"max_memory": {"cpu": 1_500_000}, "offload_folder": tmp_path}
        engine = spread.SpreadEngine(folder_of(kind), CPU, layers, **placing)
        assert set(engine.model.hf_device_map.values()) == {"cpu", "disk"}
        return engine

    return make


@pytest.mark.parametrize("kind", ["falcon-40b", "llama"])
@pytest.mark.parametrize("prefix", [[], [7, 8]])
def test_accelerate_gives_our_own_engines_logits_and_states(folder_of, spread_engine, kind, prefix):
    own = engines.TorchEngine(Weights(folder_of(kind)), CPU, exact_linear, (0, 2, 3))
    results = []
    for engine in (own, spread_engine(kind, (0, 2, 3))):
        engine.start(prefix, 3, 16)
        engine.step([[9, 10], [11, 12], [13, 14]])
        engine.drop(0)
        results.append((engine.step([[15], [16]]).numpy(), engine.states.numpy()))
    assert all(tiny.error(theirs, ours) < 0.01 for ours, theirs in zip(*results, strict=True))


@pytest.mark.parametrize("name", ENGINES)
def test_a_wave_keeps_transformers_distribution(
    folder_of, gguf_of, spread_engine, monkeypatch, name
):
    """Sequences share a prefix, read and write at different times, and end out of order."""
    if "accelerators" in name:
        monkeypatch.setattr(engines, "RowSumKV", kv.DenseKV)
        monkeypatch.setattr(kv, "compute_dtype", lambda device: torch.float32)
    if name == "llama.cpp":
        engine = engines.LlamaCppEngine(Model(gguf_of("qwen2")), 1)
    elif name == "accelerate":
        engine = spread_engine("qwen2")
    else:
        engine = engines.TorchEngine(Weights(folder_of("qwen2")), CPU, exact_linear)
    turns = [3, 40, 9, 9, 25]
    scripts = [
        [
            [7, 8, 9, *[20 + n] * (4 + n)],
            Write(Role.ASKED, 1, 4),
            [11, 12],
            Write(Role.ANSWER, 1, most),
        ]
        for n, most in enumerate(turns)
    ]
    samples = write_batch(
        engine, scripts, 80, frozenset(), np.random.default_rng(0), lambda _: True
    )
    for n, (sample, most) in enumerate(zip(samples, turns, strict=True)):
        assert sample["role"].tolist() == [0] * (6 + n) + [1] * 4 + [0] * 2 + [2] * most
        expected = log_softmax(
            tiny.transformers_logits(folder_of("qwen2"), sample["token"].tolist()), 1
        )
        taught = sample["role"] > 0
        kept = np.take_along_axis(expected, sample["top"], 1)
        assert np.abs(kept - sample["logprob"])[taught].max() < 0.03
        assert np.abs(expected.max(1) - sample["logprob"][:, 0])[taught].max() < 0.03


def test_a_product_in_integers_passes_a_nan_on():
    x, weight = torch.ones(2, 64), torch.ones(3, 64)
    x[0, 5] = torch.nan
    assert int8_linear(weight, None)(x).isnan().all(1).tolist() == [True, False]
    assert int8_linear(weight * torch.nan, None)(x[1:]).isnan().all()


@pytest.mark.parametrize("make", [int8_linear, bfloat16_linear])
def test_fast_products_survive_outliers(make):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(96, 256), torch.randn(96), torch.randn(16, 256)
    x[0] *= 1000
    x[:, 3] *= 30
    exact = exact_linear(weight, bias)(x)
    assert ((make(weight, bias)(x) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.03


def test_the_loss_covers_only_what_a_real_teacher_wrote(pretrained, tmp_path):
    folder, messages = pretrained("smollm2-135m"), [{"role": "user", "content": "Say hello."}]
    target, cache = Model(as_gguf(folder)), Cache(tmp_path, "")
    fill_cache(
        Weights(folder),
        target,
        [Prompt(messages)],
        cache,
        Allowance(tokens=500),
        placement=place(),
        seed=0,
    )
    asked, _, *self_prompted = cache.samples()
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert asked["token"][: len(prompt)].tolist() == prompt
    assert (
        not asked["role"][: len(prompt) - 1].any() and (asked["role"][len(prompt) - 1 :] == 2).all()
    )
    answers = 0
    for sample in self_prompted:
        for start in np.flatnonzero(np.diff((sample["role"] == Role.ANSWER).astype(int)) == 1):
            assert target.text(sample["token"][: start + 2].tolist()).endswith(
                "<|im_start|>assistant\n"
            )
            answers += 1
    assert answers > 0


def test_the_cache_is_bounded_and_belongs_to_one_teacher(folder_of, gguf_of, tmp_path, monkeypatch):
    monkeypatch.setattr("distill.formats.cache.MOST_BYTES", 1 << 20)
    arguments = Weights(folder_of()), Model(gguf_of()), [], Cache(tmp_path, "ours")
    fill_cache(*arguments, Allowance(tokens=10**9), placement=place(), seed=0)
    assert 1 << 19 < sum(f.stat().st_size for f in tmp_path.glob("*.npy")) < 1.01 * (1 << 20)
    with pytest.raises(DistillError, match="another teacher"):
        Cache(tmp_path, "theirs")


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_prompt_has_one_bos(gguf_of, start):
    keys = vocabulary_keys(gguf_of()) | {
        "tokenizer.ggml.add_bos_token": GGUFValue(True, GGUFValueType.BOOL),
        "tokenizer.chat_template": GGUFValue(start + tiny.CHATML, GGUFValueType.STRING),
    }
    tokens = Template(load_vocabulary(keys)).encode([{"role": "user", "content": "Hi"}])
    assert tokens[:2] == [0, 1] and tokens.count(0) == 1


def test_engines_are_compared_on_varied_tokens(folder_of, gguf_of, monkeypatch):
    """Equal tokens share their experts, as the tokens of a real batch do not."""
    step, fed = engines.TorchEngine.step, []
    monkeypatch.setattr(engines.TorchEngine, "step", lambda *a: fed.append(a[1]) or step(*a))
    writer_for(Weights(folder_of()), Model(gguf_of()), place("cpu", 1, 0, 0), (), None)
    assert len({token for (token,) in fed[-1]}) > len(fed[-1]) / 2 > 1
