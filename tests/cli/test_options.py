"""A command's record gives both its function's keywords and its flags."""

import inspect

import pytest

import distill

PLACEMENT = {"threads": 3, "gpu_layers": 0, "draft_gpu_layers": 0, "n_cpu_moe": 2}


@pytest.mark.parametrize("name", ["run", "plan_run", "prune_model", "evaluate", "chat", "serve"])
def test_an_unknown_keyword_is_named_with_the_known_ones(name):
    models = ["model", ["draft"]] if name == "evaluate" else ["model"]
    with pytest.raises(TypeError, match=rf"^{name}\(\): .*'gpu_layer'.* It takes: .*gpu_layers"):
        getattr(distill, name)(*models, gpu_layer=1)


@pytest.mark.parametrize(
    ("name", "line", "wanted"),
    [
        ("run", "run --teacher m --data a --data b", {"data": ["a", "b"], "budget": None}),
        ("plan_run", "plan --teacher m --gpus H100 --size 7", {"gpus": "H100", "size": "7"}),
        ("evaluate", "eval --target m --draft a --draft-max 3", {"drafts": ["a"], "draft_max": 3}),
        ("chat", "chat --target m --color --no-thinking Hi", {"prompt": "Hi", "thinking": False}),
        ("serve", "serve --target m --api-key k --public", {"api_key": ["k"], "public": True}),
    ],
)
def test_flags_reach_the_function_as_its_keywords(command, monkeypatch, name, line, wanted):
    signature, given = inspect.signature(getattr(distill, name)), {}
    monkeypatch.setattr(distill, name, lambda **keywords: given.update(keywords))
    flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in PLACEMENT.items()]
    assert command(*line.split(), *flags, *["--json"] * (name != "serve"))[0] == 0
    assert {key: given[key] for key in wanted | PLACEMENT} == wanted | PLACEMENT
    signature.bind(**given)
