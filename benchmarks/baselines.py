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

from benchmarks.agreement import scores, share
from benchmarks.common import SIBLING, TEACHER, conclude
from distill.budget import Allowance
from distill.cache import Cache
from distill.compute.device import open_device
from distill.export.convert import convert, vocabulary_keys
from distill.files import read_json, write_json
from distill.hub import locate
from distill.llamacpp import Model
from distill.machine import Placement
from distill.models import as_gguf, write_student
from distill.prompts import read_prompts
from distill.shape import Shape
from distill.train.loss import shortfall
from distill.train.recipe import Recipe
from distill.train.student import Student
from distill.train.trainer import Trainer
from distill.weights import Read, Weights

RATES = {"every-nth": (0.005, 0.015, 0.045), "random": (0.01, 0.03, 0.09)}
TRIAL_TOKENS = 5000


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


def compare(run: Path, prompts: Path) -> None:
    files = {name: run / f"{name}.gguf" for name in ("draft", *RATES)} | {SIBLING: as_gguf(SIBLING)}
    table = scores(run / "target.gguf", list(files.values()), read_prompts(prompts))
    figures = {name: share(table[:, column], table) for column, name in enumerate(files)}
    ours = figures["draft"]["share"]
    targets = {f"beats {kind}": ours > figures[kind]["share"] for kind in RATES}
    conclude({"prompts": len(table), **figures}, {"agreement of 0.40": ours >= 0.4, **targets})


if __name__ == "__main__":
    action, folder, what, *rest = sys.argv[1:]
    if action == "train":
        train(Path(folder), what, int(rest[0]) if rest else None)
    else:
        compare(Path(folder), Path(what))
