"""The stages in order. Each reads the run folder and writes its own files there."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill import plan
from distill.budget import Allowance
from distill.cache import Cache
from distill.compute.device import open_device
from distill.eval.drafting import LOOKUP
from distill.eval.figures import Report
from distill.eval.measure import measure
from distill.eval.page import write_page
from distill.export.convert import convert, tensor_types, vocabulary_keys
from distill.files import digest, read_json, remove, write_json
from distill.job import Job
from distill.llamacpp import Model, gpu_layers_for
from distill.machine import release_memory
from distill.models import (
    TARGET_QUANT,
    as_gguf,
    reading_as,
    short_name,
    vocabulary_of,
    write_student,
)
from distill.progress import note
from distill.prune.calibration import first_tokens
from distill.prune.cut import cut
from distill.rundir import STAGES, RunDir
from distill.teacher.generate import generate
from distill.units import show_duration

# Shares of the budget. Pruning scales with the text, and training takes what is left.
_GENERATE_UNTIL, _TRAIN_UNTIL = 0.36, 0.91
_PASSES = 2  # over the text, when the run is sized by tokens


class Pipeline:
    def __init__(self, job: Job, run: RunDir) -> None:
        self._job, self._run, self._folder = job, run, run.folder
        self._target = job.target or run.folder / "target.gguf"
        self._device = open_device(job.placement)

    def run(self, until: str) -> Report:
        job, run = self._job, self._run
        if not self._target.exists():
            note(f"Converting {job.teacher.name} to {TARGET_QUANT}, into {self._target}")
            convert(job.teacher.path, self._target, TARGET_QUANT, name=short_name(job.teacher.name))
        self._rivals = {name: None if name == LOOKUP else as_gguf(name) for name in job.rivals}
        self._forget_what_is_stale()
        for stage in STAGES[: STAGES.index(until) + 1]:
            if stage in run.stages:
                note(f"{stage}: done earlier")
                continue
            if job.seconds:
                left = show_duration(max(job.seconds - run.seconds, 0))
                note(f"{stage}: starting, {left} of the budget left")
            run.finish(stage, getattr(self, f"_{stage}")())
            gc.collect()
            release_memory()
        if until != "eval":
            return {"format": 1, "run": self._summary()}
        report = read_json(self._folder / "report.json") | {"run": self._summary()}
        write_json(self._folder / "report.json", report)
        write_page(report, self._folder / "report.html")
        return report

    def _generate(self) -> dict[str, Any]:
        job = self._job
        layers = gpu_layers_for(job.placement.device, job.placement.gpu_layers)
        allowance = Allowance(
            self._seconds_until(_GENERATE_UNTIL), job.tokens, saved=self._run.save
        )
        return generate(
            job.teacher, Model(self._target, gpu_layers=layers), job.data, self._cache(), allowance,
            placement=job.placement, seed=job.trial.seed,
        )  # fmt: skip

    def _prune(self) -> dict[str, Any]:
        job, target, cache = self._job, Model(self._target, vocab_only=True), self._cache()
        source = job.start or job.teacher
        if job.start:
            shape, read, summary = source.shape, source.read, {}
        else:
            samples = first_tokens(
                cache.split()[0], plan.calibration_tokens(cache.written, job.shape)
            )
            made = cut(source, job.shape, samples, self._device, self._folder, job.trial.seed)
            shape, read, summary = made.shape, made.read, made.summary()
        write_student(
            self._folder / "untrained",
            source.family,
            replace(shape, vocab=target.vocab_size),
            reading_as(target.vocabulary, vocabulary_of(source.path), read),
            target,
            job.target or job.teacher.path,
        )
        return summary

    def _train(self) -> dict[str, Any]:
        # transformers takes seconds to import, and only this stage needs it.
        from distill.train import recipe
        from distill.train.gain import tune_gain
        from distill.train.student import Student
        from distill.train.trainer import Trainer

        job, (samples, held_out) = self._job, self._cache().split()
        student = Student(self._folder / "untrained", self._device)
        tokens = job.tokens and _PASSES * sum(map(len, samples))
        allowance = Allowance(self._seconds_until(_TRAIN_UNTIL), tokens, saved=self._run.save)
        trainer = Trainer(student, samples, held_out, job.trial.seed)
        choose = recipe.for_pretrained if job.start else recipe.for_pruned
        results = trainer.train(allowance, choose, self._folder / "checkpoint.safetensors")
        if channels := self._run.stages["prune"].get("copying_channels"):
            results |= tune_gain(student, slice(*channels), held_out)
        student.save(self._folder / "student")
        return results

    def _export(self) -> dict[str, Any]:
        draft, name = self._folder / "draft.gguf", f"Draft for {short_name(self._job.teacher.name)}"
        keys = vocabulary_keys(self._target)
        # After a deep cut, the first token's state is too sensitive to rounding in these layers.
        fragile = 2 if self._run.stages["prune"].get("copying_channels") else 0
        convert(
            self._folder / "student",
            draft,
            self._job.quant,
            match=keys,
            name=name,
            small_head=True,
            f16_layers=fragile,
        )
        remove(self._folder / "checkpoint.safetensors")
        return {"types": tensor_types(draft)}

    def _eval(self) -> dict[str, Any]:
        job = self._job
        own: dict[str, Path | None] = {"draft.gguf": self._folder / "draft.gguf"}
        drafts = own | {
            f"./{name}" if name in own else name: path for name, path in self._rivals.items()
        }
        seconds = job.seconds and self._seconds_until(1)
        report = measure(
            (self._target.name, self._target),
            drafts,
            job.prompts,
            job.trial,
            job.placement,
            seconds,
        )
        write_json(self._folder / "report.json", report)
        return {"inputs": self._eval_inputs()}

    def _forget_what_is_stale(self) -> None:
        """A finished run is exported and measured again if its files or its rivals have changed."""
        stages = self._run.stages
        if not (self._folder / "draft.gguf").exists():
            self._run.forget("export")
        measured = stages.get("eval", {}).get("inputs") == self._eval_inputs()
        if not (measured and "export" in stages and (self._folder / "report.json").exists()):
            self._run.forget("eval")

    def _eval_inputs(self) -> str:
        job = self._job
        return digest(job.rivals, repr(job.prompts), repr(job.trial), repr(job.placement))

    def _cache(self) -> Cache:
        return Cache(
            self._folder / "cache", digest(self._run.state["fingerprints"], self._job.trial.seed)
        )

    def _seconds_until(self, share: float) -> float:
        return share * (self._job.seconds or 0) - self._run.seconds

    def _summary(self) -> dict[str, Any]:
        job, stages = self._job, self._run.stages
        return {
            "folder": str(self._folder),
            "name": job.teacher.name,
            "method": job.method,
            "teacher": job.teacher.shape.summary(),
            "student": job.shape.summary(),
            "seconds": sum(stage["seconds"] for stage in stages.values()),
            "stages": stages,
        }
