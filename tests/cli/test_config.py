"""A file gives any flag, on the command line and from Python alike."""

from pathlib import Path

import pytest

import distill
from distill.options import PruneOptions, RunOptions, command

FILE = """
teacher = "m"
budget = "2h"
seed = 7
gpu-layers = 3
text_weight = 1
data = "rows.jsonl"
against = ["a", "b"]
thinking = false
json = true
[train]
learning_rate = 1e-3
passes = 2
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c.toml").write_text(FILE)


options_of = command(RunOptions)(lambda options: options)


@pytest.fixture
def from_flags(command, monkeypatch):
    def parse(*flags):
        given = []
        monkeypatch.setattr(
            distill, "run", lambda **own: given.append(options_of(**own)) or {"a": 1}
        )
        code, shown, said = command("run", "--config", "c.toml", *flags)
        assert code == 0 and '"a": 1' in shown, said
        return given[0]

    return parse


def test_a_file_gives_every_kind_of_flag(from_flags):
    for options in (from_flags(), options_of(config="c.toml")):
        assert (options.teacher, options.budget, options.seed) == ("m", "2h", 7)
        assert (options.gpu_layers, options.thinking, options.text_weight) == (3, False, 1)
        assert (options.data, options.against) == (["rows.jsonl"], ["a", "b"])
        assert options.train == {"learning_rate": 1e-3, "passes": 2} and options.until == "eval"


def test_a_flag_wins_even_at_its_default_and_over_its_rival(from_flags):
    flags = "--teacher", "n", "--seed", 0, "--against", "c", "--thinking", "--tokens", "1k"
    keywords = {"seed": 0, "against": ["c"], "thinking": True, "tokens": "1k"}
    for options in (from_flags(*flags), options_of("n", config="c.toml", **keywords)):
        assert {name: getattr(options, name) for name in keywords} == keywords
        assert (options.teacher, options.budget, options.gpu_layers) == ("n", None, 3)
    assert options_of(config="c.toml", train={"passes": 3}).train == {
        "learning_rate": 1e-3,
        "passes": 3,
    }


def test_prune_has_a_budget_beside_its_tokens():
    Path("c.toml").write_text('budget = "2h"\nlayers = 3\nrepair = false', "utf-8-sig")
    options = command(PruneOptions)(lambda own: own)("m", config="c.toml", tokens=9, size="50%")
    assert (options.budget, options.tokens, options.layers, options.repair) == (
        "2h",
        9,
        None,
        False,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgit = 3", "unknown key, budgit. Did you mean budget?"),
        ("[optimiser]", "unknown key, optimiser. It takes: "),
        ('config = "other.toml"', "unknown key, config"),
        ("learning_rate = 0.1", "below a line: [train]"),
        ('seed = "one"', "seed in c.toml is 'one'. Give a whole number."),
        ("seed = true", "Give a whole number."),
        ("thinking = 1", "Give true or false."),
        ("data = [1]", "Give a string or a list of them."),
        ("gpu_layers = 1\ngpu-layers = 2", "twice"),
        ("budget = 30m", "not valid TOML"),
        ("train = 3", "should be a table"),
        ("[train]\nlearningrate = 0.1", "Did you mean learning_rate?"),
        (
            "[train]\nlearning_rate = -1",
            "learning_rate is -1 in [train] in c.toml. Give a number above",
        ),
        ("[train]\nlearning_rate = nan", "Give a number above zero"),
        ('[train]\npasses = "2"', "Give a number above zero"),
        ("[train]\nbatch_tokens = 0", "Give a whole number from 16"),
        ("[train]\nlength = 1.5", "Give a whole number"),
        ('[train]\nloss = "mse"', "Give kl, ce or gce."),
        (None, "can't read c.toml"),
    ],
)
def test_a_bad_file_is_explained(command, text, cause):
    Path("c.toml").write_text(text) if text else Path("c.toml").unlink()
    for name in ("run", "prune"):
        if name == "run" or "thinking" not in (text or ""):
            code, _, said = command(name, "--teacher", "m", "--config", "c.toml")
            assert code == 2 and cause in said
    with pytest.raises(distill.DistillError) as refusal:
        distill.run("m", config="c.toml")
    assert cause in str(refusal.value)


@pytest.mark.parametrize(("name", "cause"), [("board", "Use one of: "), ("aim", "pip install aim")])
def test_a_tracker_is_checked_before_any_work(gguf_of, name, cause):
    with pytest.raises(distill.DistillError, match=cause):
        distill.run(gguf_of(), log_with=name, out="run")
    assert not Path("run").exists()
