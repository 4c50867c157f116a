import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from distill.formats.run import TrainSettings
from distill.formats.samples import Role, opening_of
from distill.train import checkpoint, trainer
from distill.train.divergence import RECENT, Diverged, Watch
from distill.train.learner import Guesses, Learner
from distill.train.loss import all_columns
from distill.train.metrics import Metrics
from distill.train.optimiser import RelativeAdam
from distill.train.recipe import Recipe, rate_at
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer
from distill.util.budget import Allowance
from tests import tiny
from tests.runs import interrupt_training, metrics_of


class Table(Learner):
    """This learner has a row of logits for each token."""

    context, batch_tokens = 512, 700

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.trained = {"table": torch.zeros(tiny.VOCAB, tiny.VOCAB, requires_grad=True)}

    def guesses(self, batch, rng):
        rows = np.flatnonzero(batch.has_loss)
        yield Guesses(self.trained["table"][batch.field("token")[rows]], rows)

    def columns(self, top, rng):
        return all_columns(torch.eye(tiny.VOCAB), top)

    def optimiser(self):
        return RelativeAdam(self.trained, {"table": torch.ones(1)})

    def save(self, folder):
        raise NotImplementedError


def counting(count=40, by=1):
    samples = tiny.samples(count)
    for sample in samples:  # The teacher counts upwards.
        sample["top"] = (sample["token"][:, None] + by * np.arange(1, 33)) % tiny.VOCAB
        sample["logprob"][:, 1:] = -np.inf
    return samples


def train(folder, allowance=None, learner=None, audition=(), trackers=(), **settings):
    samples = counting()
    stream = Stream(samples[:36], opening_of(samples), Table.context, seed=0)
    recipe = Recipe(0.3, settings=TrainSettings(**settings))
    own = Trainer(learner or Table(), stream, Judges(samples[36:], [*audition]), recipe, seed=0)
    metrics = Metrics(folder, "table", trackers)
    return own.train(allowance or Allowance(tokens=21_000), folder / "saved", metrics)


def go_wrong(monkeypatch, factor, when):
    """Multiplies the rate wherever `when` holds of its peak and the share that is done."""
    monkeypatch.setattr(
        trainer,
        "rate_at",
        lambda peak, step, done: rate_at(peak, step, done) * (factor if when(peak, done) else 1),
    )


def test_each_step_has_a_line_with_torchs_own_figures(tmp_path):
    result = train(tmp_path, batch_tokens=10_000)  # Each batch is the whole text.
    start, *lines = metrics_of(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, result.steps + 1))
    assert lines[-1]["tokens"] == result.tokens and lines[0]["learning_rate"] == 0.3 / 8
    rows = np.concatenate(counting()[:36])
    table = Table().trained["table"]
    loss = torch.nn.functional.cross_entropy(
        table[rows["token"].copy()], torch.tensor(rows["top"][:, 0].astype(int))
    )
    assert lines[0]["loss"] == pytest.approx(loss.item())
    norm = torch.autograd.grad(loss, table)[0].norm().item()
    assert lines[0]["gradient_norm"] == pytest.approx(norm, rel=1e-3)
    checks = [line for line in (start, *lines) if "held_out_kl" in line]
    assert [(c["tokens"], c["held_out_kl"]) for c in checks] == [
        (p.tokens, p.kl) for p in result.curve
    ]
    assert result.losses == [[line["tokens"], round(line["loss"], 4)] for line in lines]


@pytest.mark.parametrize("at", [3, 12, 24])
def test_a_resumed_run_has_the_metrics_of_an_unbroken_one(tmp_path, monkeypatch, at):
    train(tmp_path / "whole", learner=(whole := Table()))
    interrupt_training(monkeypatch, at)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "tok')
    train(tmp_path, learner=(broken := Table()))
    assert metrics_of(tmp_path) == metrics_of(tmp_path / "whole")
    assert broken.trained["table"].equal(whole.trained["table"])


def test_tensorboard_has_each_line_once_after_a_resume(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interrupt_training(monkeypatch, at=7)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, trackers=["tensorboard"])
    assert metrics_of(tmp_path)[-1]["step"] > 0 and not (tmp_path / "saved").exists()
    train(tmp_path, trackers=["tensorboard"])
    board = EventAccumulator(str(tmp_path / "logs/table")).Reload()
    for name in ("loss", "tokens", "learning_rate", "gradient_norm", "held_out_tokens_per_step"):
        wanted = [(line["step"], line[name]) for line in metrics_of(tmp_path) if name in line]
        assert np.allclose([(event.step, event.value) for event in board.Scalars(name)], wanted)


def test_a_tracker_that_fails_does_not_stop_training(tmp_path, capsys):
    (tmp_path / "logs").write_text("a file is in its way")
    assert train(tmp_path, trackers=["tensorboard"]).agreement > 0.9
    assert capsys.readouterr().err.count("tensorboard failed") == 1


@pytest.mark.parametrize("factor", [math.nan, -50])
@pytest.mark.parametrize("start", [0.05, 0.5, 0.95])
def test_a_loss_that_diverges_goes_back_at_a_lower_rate(tmp_path, monkeypatch, factor, start):
    factor *= 100 if start > 0.9 else 1  # The rate has all but fallen to zero by then.
    go_wrong(monkeypatch, factor, lambda peak, done: peak > 0.2 and done > start)
    result = train(tmp_path)
    lines = metrics_of(tmp_path)
    assert result.divergences == 1 and result.curve[-1].agreement > 0.9
    assert [line["step"] for line in lines] == list(range(result.steps + 1))
    assert max(line["loss"] for line in lines[1:]) == lines[1]["loss"]
    for before, line in pairwise(lines):
        peak = 0.15 if line.get("divergences") else 0.3
        wanted = rate_at(peak, before["step"], before["tokens"] / 21_000)
        assert line["learning_rate"] == pytest.approx(wanted)


@pytest.mark.parametrize("tokens", [1400, 3500, 14_000])  # A check or a step comes next.
def test_one_that_keeps_diverging_fails_and_leaves_a_sound_checkpoint(
    tmp_path, monkeypatch, capsys, tokens
):
    go_wrong(monkeypatch, math.nan, lambda peak, done: done >= 0.4)
    with pytest.raises(Diverged, match="not finite"):
        train(tmp_path, Allowance(tokens=tokens))
    assert capsys.readouterr().err.count("goes back") == 3
    groups = [*map(checkpoint.load(tmp_path / "saved", set())[1], ("weights", "best", "adam"))]
    assert all(group and all(x.isfinite().all() for x in group.values()) for group in groups)
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@pytest.mark.parametrize("seed", range(3))
def test_batches_that_differ_much_are_no_divergence_but_a_slow_rise_is(seed):
    rng = np.random.default_rng(seed)
    losses = rng.choice([0.3, 3.0], 20_000, p=[0.8, 0.2]) * rng.lognormal(0, 0.3, 20_000)
    for stretch in losses.reshape(20, -1):
        watch = Watch(stretch[:RECENT], held_out=0.8)
        for step, loss in enumerate(stretch[RECENT:]):
            watch.see(step, loss, 1)
    with pytest.raises(Diverged, match="has risen"):
        for step in range(400):
            watch.see(step, 1.01**step, 1)


def test_training_that_goes_a_little_wrong_ends_with_its_best_weights(tmp_path, monkeypatch):
    go_wrong(monkeypatch, -1, lambda peak, done: done > 0.4)
    result = train(tmp_path, learner=(learner := Table()), learning_rate=0.02)
    first, *_, last = result.curve
    best = result.curve[result.kept]
    assert first.agreement < 0.01 and best.agreement == result.agreement > 0.9
    assert best.tokens_per_step == max(point.tokens_per_step for point in result.curve)
    assert learner.measure([counting()[36:]]).kl == pytest.approx(best.kl) and best.kl < last.kl


def test_the_audition_overrules_the_held_out_text(tmp_path):
    learner, backwards = Table(), counting(10, by=-1)
    with torch.no_grad():
        learner.trained["table"] += torch.eye(tiny.VOCAB).roll(-1, 1) / 100
    result = train(tmp_path, learner=learner, audition=backwards)
    first, *_, last = result.curve
    assert first.audition_agreement == 1 and last.audition_agreement < 0.1
    assert last.agreement > 0.9 and result.kept == 0
    assert learner.measure([backwards]).agreement == 1


@pytest.mark.parametrize("seed", range(4))
def test_tokens_a_step_are_what_a_chain_would_have_accepted(seed):
    rng, learner, samples = np.random.default_rng(seed), Table(), counting(5)
    knows = rng.random(tiny.VOCAB) < 0.7
    with torch.no_grad():
        learner.trained["table"] += (
            torch.eye(tiny.VOCAB).roll(1, 1) * torch.tensor(2 * knows - 1)[:, None]
        )
    runs = []
    for sample in samples:
        sample["role"] = rng.choice(list(Role), len(sample), p=[0.05, 0.05, 0.9])
        right = knows[sample["token"]] & (answered := sample["role"] == Role.ANSWER)
        runs += [right[at : at + 3].cumprod().sum() for at in np.flatnonzero(answered)]
    measure = learner.measure([samples[:2], samples[2:]])
    assert measure.tokens_per_step == pytest.approx(1 + np.mean(runs))
    assert measure.agreement == pytest.approx(np.mean(np.array(runs) > 0))


def curve_of(**figures):
    points = zip(*figures.values(), strict=True)
    return [dict(zip(figures, own, strict=True), kl=1, audition_tokens=2500) for own in points]


@pytest.mark.parametrize(("positions", "kept"), [(100, 0), (10_000, 2)])
def test_a_gain_within_the_noise_keeps_the_start(positions, kept):
    curve = curve_of(agreement=(0.8, 0.79, 0.82, 0.81))
    assert Recipe(1, needs_clear_gain=True).kept(curve, positions) == kept
    assert Recipe(1).kept(curve, positions) == 2


def test_the_chain_counts_before_the_first_guess():
    curve = curve_of(agreement=(0.3, 0.6, 0.59), tokens_per_step=(1.3, 1.8, 1.9))
    assert Recipe(1).kept(curve, 1000) == 2


@pytest.mark.parametrize(
    ("audition", "kept"), [((1.7, 1.69, 1.69), 3), ((1.7, 1.685, 1.67), 2), ((1.7, 1.6, 1.6), 1)]
)
def test_the_held_out_text_settles_what_the_audition_cannot_tell(audition, kept):
    curve = curve_of(tokens_per_step=(1, 2, 2.1, 2.2), audition_tokens_per_step=(1, *audition))
    assert Recipe(1).kept(curve, 1000) == kept


def test_a_timed_run_ends_on_time_though_the_clock_is_seldom_read(tmp_path, monkeypatch):
    """Its first step is slow, as one that compiles kernels is."""
    clock, step, readings = [0.0], Trainer._step, []

    def timed(own, *rest):
        clock[0] += 1 if clock[0] else 10
        return step(own, *rest)

    monkeypatch.setattr(Trainer, "_step", timed)
    monkeypatch.setattr(Allowance, "elapsed", property(lambda _: readings.append(1) or clock[0]))
    result = train(tmp_path, Allowance(seconds=300), batch_tokens=96)
    rates = [line["learning_rate"] for line in metrics_of(tmp_path)[8:]]
    assert 300 <= clock[0] <= 301 and len(readings) < 40 and len(result.curve) == 6
    assert np.allclose(rates, np.linspace(0.3 * 284 / 300, 0, len(rates)), atol=0.005)
