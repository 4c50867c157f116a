"""A run's draft beside other starts, each trained on the run's own cache for as many tokens.

    every-nth  the same shape, from evenly spaced layers. Only where the run kept the width
    dropping   whole layers and nothing else, at least as many parameters as the run's draft
    random     the same shape, with random weights but the run's embedding
    channels   our own cut, keeping the largest channels in place of the principal directions

The first three get the best of three learning rates in a short trial. The last trains as runs do.

Usage: python -m benchmarks.baselines train RUN_FOLDER START [THREADS]
       python -m benchmarks.baselines compare RUN_FOLDER PROMPTS [LEAST_AGREEMENT]
"""

import sys
import tempfile
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.agreement import scores, share
from benchmarks.common import SIBLING, conclude
from distill.compute.device import open_device
from distill.data.prompts import read_prompts
from distill.export.convert import convert, vocabulary_keys
from distill.families.shape import Shape
from distill.formats.cache import Cache
from distill.generate import plan
from distill.llamacpp import Model
from distill.methods.files import as_gguf, write_student
from distill.methods.prune import width
from distill.methods.prune.calibration import first_tokens
from distill.methods.prune.cut import cut
from distill.methods.prune.trace import Trace
from distill.models.locating import locate
from distill.models.weights import Read, Weights
from distill.pipeline import train as stage
from distill.train.loss import shortfall
from distill.train.recipe import Recipe
from distill.train.student import Student
from distill.train.trainer import Trainer
from distill.util.budget import Allowance
from distill.util.files import read_json, write_json
from distill.util.machine import Placement

_INHERITED = 0.005, 0.015, 0.045
RATES = {"every-nth": _INHERITED, "dropping": _INHERITED, "random": (0.01, 0.03, 0.09)}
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


def random(ours: Weights) -> Read:
    rng, dims = np.random.default_rng(0), ours.shape.tensors()

    def read(name: str) -> np.ndarray:
        if name == "embed.weight":
            return ours.read(name)
        if "norm" in name:
            return np.ones(dims[name], np.float32)
        return rng.normal(0, 0.02, dims[name]).astype(np.float32)

    return read


def largest_channels(trace: Trace, count: int) -> torch.Tensor:
    """By the same second moments that the principal directions come from."""
    kept = width.moments(trace).diagonal().topk(count).indices.sort().values
    return torch.eye(trace.teacher.shape.hidden, device=trace.device)[:, kept]


class Baseline:
    def __init__(self, run: Path, scratch: Path, placement: Placement) -> None:
        self._scratch, self._placement, self._device = scratch, placement, open_device(placement)
        state, self._ours = read_json(run / "run.json"), Weights(run / "untrained")
        self._teacher, self._target = Weights(locate(state["plan"]["name"])), target_of(run)
        self._shape = replace(self._ours.shape, norm_eps=self._teacher.shape.norm_eps)
        self._cache = Cache(run / "cache", read_json(run / "cache/index.json")["fingerprint"])
        self._tokens = state["stages"]["train"]["tokens"]
        self._start, self._end = scratch / "start", scratch / "end"

    def make(self, kind: str, out: Path) -> dict[str, Any]:
        results = self._channels() if kind == "channels" else self._tuned(kind)
        keys = vocabulary_keys(self._target)
        convert(self._end, out, "Q8_0", match=keys, f16_layers=2 * (kind == "channels"))
        return results | Weights(self._end).shape.summary()

    def _channels(self) -> dict[str, Any]:
        tokens = plan.calibration_tokens(self._cache.written, self._shape)
        text = first_tokens(self._cache.split()[0], tokens)
        made = cut(
            self._teacher, self._shape, text, self._device, self._scratch, 0, largest_channels
        )
        self._write(made.shape, made.read)
        folders = self._start, self._scratch / "checkpoint", self._end
        course = stage.Course(
            "prune", *folders, self._cache, made.copying_channels, None, self._placement, 0
        )
        return stage.train(course, Allowance(tokens=self._tokens))

    def _tuned(self, kind: str) -> dict[str, Any]:
        shape, whole = self._shape, self._teacher.shape
        if kind == "dropping":
            room = shape.parameters - whole.outer_parameters
            shape = replace(whole, layers=max(ceil(room / whole.block_parameters), 1))
        self._write(
            shape, random(self._ours) if kind == "random" else every_nth(self._teacher, shape)
        )
        trials = {r: self._distil(r, TRIAL_TOKENS, 3)[1]["curve"][-1]["kl"] for r in RATES[kind]}
        student, results = self._distil(rate := min(trials, key=trials.__getitem__), self._tokens)
        student.save(self._end)
        return results | {"rate": rate, "trials": trials}

    def _distil(self, rate: float, tokens: int, judges: int | None = None) -> tuple[Student, dict]:
        student, saved = Student(self._start, self._device), self._scratch / "checkpoint"
        saved.unlink(missing_ok=True)
        samples, held_out = self._cache.split()
        trainer = Trainer(student, samples, held_out[:judges], seed=0)
        recipe = Recipe(shortfall, rate)
        return student, trainer.train(Allowance(tokens=tokens), lambda _: recipe, saved)

    def _write(self, shape: Shape, read: Read) -> None:
        teacher, tokenizer = self._teacher, Model(self._target, vocab_only=True)
        write_student(self._start, teacher.family, shape, read, tokenizer, teacher.path)


def target_of(run: Path) -> Path:
    own = run / "target.gguf"
    return own if own.exists() else Path(read_json(run / "run.json")["plan"]["name"])


def train(run: Path, kind: str, threads: int | None) -> None:
    with tempfile.TemporaryDirectory(dir=run) as scratch:
        baseline = Baseline(run, Path(scratch), Placement(threads=threads))
        write_json(run / f"{kind}.json", baseline.make(kind, run / f"{kind}.gguf"))


def compare(run: Path, prompts: Path, least: float) -> None:
    made = [kind for kind in (*RATES, "channels") if (run / f"{kind}.gguf").exists()]
    files = {name: run / f"{name}.gguf" for name in ("draft", *made)} | {SIBLING: as_gguf(SIBLING)}
    table = scores(target_of(run), list(files.values()), read_prompts(prompts))
    figures = {name: share(table[:, column], table) for column, name in enumerate(files)}
    leads = {kind: share(table[:, 0] - table[:, n], table) for n, kind in enumerate(made, 1)}
    targets = {f"beats {kind}": lead["share"] > 0 for kind, lead in leads.items()}
    if least:
        targets[f"agreement of {least}"] = figures["draft"]["share"] >= least
    conclude({"prompts": len(table), **figures, "leads": leads}, targets)


if __name__ == "__main__":
    action, folder, what, *rest = sys.argv[1:]
    if action == "train":
        train(Path(folder), what, int(rest[0]) if rest else None)
    else:
        compare(Path(folder), Path(what), float(rest[0]) if rest else 0)
