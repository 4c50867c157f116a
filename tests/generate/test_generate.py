import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFValue, GGUFValueType

from distill import DistillError
from distill.compute.linear import bfloat16_linear, exact_linear, int8_linear
from distill.data.prompts import Prompt
from distill.export.cached import as_gguf
from distill.export.tokenizer import load_vocabulary, vocabulary_keys
from distill.formats.cache import Cache
from distill.formats.samples import Role
from distill.generate.generate import fill_cache
from distill.llamacpp import Model, place
from distill.models.weights import Weights
from distill.templates.template import Template
from distill.util.budget import Allowance
from tests import tiny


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
    asked, *self_prompted = cache.samples()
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


def test_the_cache_belongs_to_one_teacher(tmp_path):
    Cache(tmp_path, "ours").append(tiny.samples(2))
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
