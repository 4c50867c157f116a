"""A run's draft beside the same shape from every n-th layer and from random weights.

All three learn from the run's own cache, with the same loss, for the same number of tokens. Each
baseline gets the teacher's embedding and the best of three learning rates in a short trial.

Usage: python -m benchmarks.baselines train RUN_FOLDER every-nth|random [THREADS]
       python -m benchmarks.baselines compare RUN_FOLDER PROMPTS
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import SIBLING, TEACHER, conclude
from distill.budget import Allowance
from distill.cache import Cache
from distill.compute.device import open_device
from distill.eval.decoder import Answer, decode
from distill.eval.drafters.model import ModelDrafter
from distill.eval.figures import interval
from distill.eval.race import agreement
from distill.eval.sampling import Sampler
from distill.export.convert import convert, vocabulary_keys
from distill.files import digest, read_json, write_json
from distill.hub import locate
from distill.llamacpp import Context, Model
from distill.machine import Placement, cores
from distill.models import as_gguf, write_student
from distill.prompts import read_prompts
from distill.shape import Shape
from distill.template import Template
from distill.train.loss import shortfall
from distill.train.recipe import Recipe
from distill.train.student import Student
from distill.train.trainer import Trainer
from distill.weights import Read, Weights

RATES = {"every-nth": (0.005, 0.015, 0.045), "random": (0.01, 0.03, 0.09)}
TRIAL_TOKENS = 5000
MAX_TOKENS = 96


def every_nth(teacher: Weights, shape: Shape) -> Read:
    """Evenly spaced layers, each with the neurons that have the largest weights."""
    kept = np.linspace(0, teacher.shape.layers - 1, shape.layers).round().astype(int)

    def read(name: str) -> np.ndarray:
        layer, _, part = name.partition(".")
        if not layer.isdigit():
            return teacher.read(name)
        source = kept[int(layer)]
        tensor = teacher.read(f"{source}.{part}")
        if part not in ("gate.weight", "up.weight", "down.weight"):
            return tensor
        up, down = (teacher.read(f"{source}.{x}.weight") for x in ("up", "down"))
        neurons = np.argsort(-np.linalg.norm(up, axis=1) * np.linalg.norm(down, axis=0))[
            : shape.ffn
        ]
        return tensor[:, neurons] if part == "down.weight" else tensor[neurons]

    return read


def random(teacher: Weights, shape: Shape) -> Read:
    rng, dims = np.random.default_rng(0), shape.tensors()

    def read(name: str) -> np.ndarray:
        if name == "embed.weight":
            return teacher.read(name)
        if "norm" in name:
            return np.ones(dims[name], np.float32)
        return rng.normal(0, 0.02, dims[name]).astype(np.float32)

    return read


def train(run: Path, kind: str, threads: int | None) -> None:
    teacher, device = Weights(locate(TEACHER)), open_device(Placement(threads=threads))
    shape = replace(Weights(run / "student").shape, norm_eps=teacher.shape.norm_eps)
    read = {"every-nth": every_nth, "random": random}[kind](teacher, shape)
    samples, held_out = Cache(
        run / "cache", read_json(run / "cache/index.json")["fingerprint"]
    ).split()
    target = run / "target.gguf"
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        start, end = Path(scratch, "start"), Path(scratch, "end")
        write_student(
            start, teacher.family, shape, read, Model(target, vocab_only=True), teacher.path
        )

        def distil(rate: float, tokens: int, judges: int | None) -> tuple[Student, dict]:
            student, saved = Student(start, device), Path(scratch, f"{rate}-{tokens}")
            trainer = Trainer(student, samples, held_out[:judges], seed=0)
            recipe = Recipe(shortfall, rate)
            return student, trainer.train(Allowance(tokens=tokens), lambda _: recipe, saved)

        trials = {rate: distil(rate, TRIAL_TOKENS, 3)[1]["curve"][-1]["kl"] for rate in RATES[kind]}
        rate = min(trials, key=trials.__getitem__)
        student, results = distil(
            rate, read_json(run / "run.json")["stages"]["train"]["tokens"], None
        )
        student.save(end)
        convert(end, run / f"{kind}.gguf", "Q8_0", match=vocabulary_keys(target))
    write_json(run / f"{kind}.json", results | {"rate": rate, "trials": trials})


def greedy_answers(run: Path, target: Context, prompts: list[list[int]]) -> list[list[int]]:
    """Kept in the run folder: they take most of the time, and no draft changes them."""
    kept = run / f"answers-{digest(prompts)}.json"
    if not kept.exists():
        answers = [Answer.timed(decode(target, p, MAX_TOKENS, Sampler(0, 0))) for p in prompts]
        write_json(kept, {"answers": [answer.tokens for answer in answers]})
    return read_json(kept)["answers"]


def compare(run: Path, prompts: Path) -> None:
    """Agreement needs no timing, so the drafts only score the target's greedy answers."""
    files = {name: run / f"{name}.gguf" for name in ("draft", *RATES)} | {SIBLING: as_gguf(SIBLING)}
    target = Context(Model(run / "target.gguf"), 4096, cores())
    drafters = [
        ModelDrafter(Context(Model(file), 4096, cores()), target.model.vocab_size)
        for file in files.values()
    ]
    template, questions, rows = Template(target.model), read_prompts(prompts), []
    encoded = [template.encode(question.messages) for question in questions]
    categories = [question.category for question in questions]
    for tokens, answer in zip(encoded, greedy_answers(run, target, encoded), strict=True):
        for drafter in drafters:
            drafter.rewind(0)
        rows.append([*agreement(target, [*drafters], tokens, answer, 0).sum(1), len(answer)])
    table, figures = np.array(rows, float), {}
    for column, name in enumerate(files):
        pairs = table[:, [column, -1]]
        figures[name] = {
            "agreement": _ratio(pairs.sum(0)),
            "ci95": interval(pairs, _ratio),
            "by_category": {
                category: round(_ratio(pairs[np.array(categories) == category].sum(0)), 2)
                for category in dict.fromkeys(categories)
            },
        }
    ours = figures["draft"]["agreement"]
    targets = {f"beats {kind}": ours > figures[kind]["agreement"] for kind in RATES}
    conclude({"prompts": len(rows), **figures}, {"agreement of 0.40": ours >= 0.4, **targets})


def _ratio(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


if __name__ == "__main__":
    action, folder, what, *rest = sys.argv[1:]
    if action == "train":
        train(Path(folder), what, int(rest[0]) if rest else None)
    else:
        compare(Path(folder), Path(what))
