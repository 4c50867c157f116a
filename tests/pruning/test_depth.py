"""Depth cuts: choosing the layers, scoring the candidates, and bridging the gaps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distill import DistillError
from distill.export.tokenizer import tokenizer_of
from distill.models.weights import Weights
from distill.pruning.choosing.judge import Judge
from distill.pruning.choosing.search import Search
from distill.pruning.dropping import gaps, parse_layers, show_layers, spans
from distill.pruning.repair.bridge import Strength, bridged
from distill.pruning.students import Shortened
from distill.pruning.trace import Trace
from distill.pruning.writing import write_cut
from tests import tiny

CPU = torch.device("cpu")


@given(st.frozensets(st.integers(0, 38), min_size=1))
def test_layers_are_read_as_they_are_shown(dropped):
    assert parse_layers(show_layers(dropped), 40) == dropped == parse_layers([*dropped], 40)
    assert [layer for gap in gaps(dropped) for layer in gap] == sorted(dropped)
    covered = spans(40, dropped)
    assert [n for span in covered for n in span] == [*range(40)]
    assert all(len({*span} - dropped) == 1 for span in covered)


@pytest.mark.parametrize("text", ["3-5,9", "3 - 5, 9,", "9 3\u20135", "[3, 4, 5, 9]", "3-4;4-5;9"])
def test_layers_as_people_type_them(text):
    assert parse_layers(text, 12) == {3, 4, 5, 9}


@pytest.mark.parametrize("text", ["", "5-3", "-1", "3-", "1.5", "3:5", "last", "12", "0-11"])
def test_layers_that_could_be_misread_are_refused(text):
    with pytest.raises(DistillError, match="--drop"):
        parse_layers(text, 12)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=40), st.integers(1, 4), st.data())
def test_every_finalist_has_the_size_and_keeps_the_kinds(harms, period, data):
    depth = len(harms)
    count = data.draw(st.integers(1, depth - 1))
    search = Search(depth, lambda drops: [sum(harms[n] for n in d) for d in drops], period)
    for dropped in search.finalists(count):
        kept = [layer for layer in range(depth) if layer not in dropped]
        assert len(dropped) == count and kept[0] == 0
        assert all(new % period == old % period for new, old in enumerate(kept))


def test_the_search_finds_idle_layers_whether_or_not_they_are_adjacent():
    for idle in ({3, 4, 5}, {2, 7, 11}):
        search = Search(12, lambda drops, idle=idle: [len(d - idle) for d in drops])
        assert idle in search.finalists(3)


@pytest.mark.parametrize("kind", ["llama-biased", "granite-moe", "gemma3", "falcon-40b", "gpt2"])
def test_a_bridged_student_scores_as_its_folder_does_in_transformers(folder_of, tmp_path, kind):
    teacher = Weights(folder_of(kind))
    trace = Trace(teacher, tiny.samples(), [], CPU, tmp_path)
    trace.record(lambda done: None)
    (student,) = bridged(trace, frozenset({1}), [Strength(1, 0.5)], tmp_path)
    write_cut(tmp_path / "cut", teacher, student, tokenizer_of(teacher.path))
    (sample,) = tiny.samples(1, seed=2)
    tokens = sample["token"].tolist()
    wanted, given = (
        torch.tensor(tiny.transformers_logits(folder, tokens)[:-1]).log_softmax(1)
        for folder in (teacher.path, tmp_path / "cut")
    )
    expected = {
        "perplexity": torch.nn.functional.nll_loss(given, torch.tensor(tokens[1:])).exp().item(),
        "kl": (wanted.exp() * (wanted - given)).sum(1).mean().item(),
        "agreement": (wanted.argmax(1) == given.argmax(1)).float().mean().item(),
    }
    for score in Judge(teacher, CPU).scores([student, Weights(tmp_path / "cut")], [sample]):
        assert score.to_json() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("kind", ["llama", "qwen3-moe", "gemma3"])
@pytest.mark.parametrize("count", [1, 24])
def test_a_repair_is_no_worse_and_touches_only_what_writes(folder_of, tmp_path, kind, count):
    teacher = Weights(folder_of(kind))
    made = tiny.cut(teacher, replace(teacher.shape, layers=3), tmp_path, count)
    plain, own = Judge(teacher, CPU).scores([made.plain, made.student], tiny.samples(8, seed=3))
    assert own.kl <= 1.01 * plain.kl and (own.kl < plain.kl or count == 1)
    without = Shortened(teacher, made.student.dropped)
    names = made.shape.tensors()
    changed = [n for n in names if not np.array_equal(made.read(n), without.read(n))]
    assert all(name.split(".")[1].startswith(("o", "down")) for name in changed)
