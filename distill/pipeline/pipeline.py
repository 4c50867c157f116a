"""The stages in order. Each reads the run folder and writes its own files there."""

import gc
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from distill.compute import team
from distill.compute.device import open_device
from distill.eval.figures import Report
from distill.eval.measure import measure
from distill.eval.report.card import write_card
from distill.eval.report.page import write_page
from distill.export.convert import common_tokens, convert, vocabulary_keys
from distill.families.shape import Shape
from distill.formats.cache import Cache, Sample, token_uses
from distill.formats.rundir import CHECKPOINT, STAGES, RunDir, remove_checkpoint, seconds_before
from distill.generate import plan
from distill.generate.generate import generate
from distill.llamacpp import Model, gpu_layers_for
from distill.llamacpp.vocab import source_rows
from distill.methods.eagle3.layout import HeadShape
from distill.methods.eagle3.start import first_head
from distill.methods.files import (
    TARGET_QUANT,
    draft_source,
    in_vocabulary,
    licence_of,
    short_name,
    tokenizer_of,
    vocabulary_of,
    write_student,
)
from distill.methods.loading import FILELESS, Source
from distill.methods.medusa.learner import first_heads
from distill.methods.prune.calibration import first_tokens, renumbered
from distill.methods.prune.cut import cut
from distill.models.weights import Read, Weights, model_fingerprint, open_gguf
from distill.pipeline.job import Job
from distill.planner.packing import pack, pack_unmeasured
from distill.train import checkpoint
from distill.util.budget import GENERATE_UNTIL, PASSES, Allowance, measuring_seconds
from distill.util.errors import Damaged, DistillError
from distill.util.files import atomic, digest, read_json, remove, write_json
from distill.util.machine import release_memory
from distill.util.progress import note
from distill.util.units import show_duration

_JUDGED = 1500, 8000  # tokens of held-out text on which packings are compared


class Pipeline:
    def __init__(self, job: Job, run: RunDir) -> None:
        self._job, self._brief, self._run, self._folder = job, job.brief, run, run.folder
        self._target = job.brief.target or run.folder / "target.gguf"
        self._vocabulary = job.brief.target or job.brief.teacher.path

    def run(self) -> Report:
        job, run, teacher, until = self._job, self._run, self._brief.teacher, self._brief.until
        if self._brief.converts and not _is_whole(self._target):
            note(f"Converting {teacher.name} to {TARGET_QUANT}, into {self._target}")
            convert(teacher.path, self._target, TARGET_QUANT, name=short_name(teacher.name))
        rivals = job.rivals if until == "eval" else ()
        self._rivals = {name: draft_source(name) for name in rivals}
        self._forget_what_is_stale()
        if "export" not in run.stages:
            self._mend_cache()
        for stage in STAGES[: STAGES.index(until) + 1]:
            if stage in run.stages:
                note(f"{stage}: done earlier")
                continue
            if self._brief.seconds:
                left = show_duration(max(self._seconds_until(1), 0))
                note(f"{stage}: starting, {left} of the budget left")
            self._device = open_device(self._brief.placement)  # shared work takes fewer threads
            run.finish(stage, getattr(self, f"_{stage}")())
            gc.collect()
            release_memory()
        if until != "eval":
            return {"format": 1, "run": self._summary()}
        report = read_json(self._folder / "report.json") | {"run": self._summary()}
        write_json(self._folder / "report.json", report)
        write_page(report, self._folder / "report.html")
        write_card(self._folder / "README.md", report, licence_of(teacher))
        return report

    def _generate(self) -> dict[str, Any]:
        share = self._job.plan.get("generate_until", GENERATE_UNTIL[self._job.candidate.method])
        return self._write(
            Allowance(self._seconds_until(share), self._brief.tokens, self._run.save)
        )

    def _mend_cache(self) -> None:
        """Text that was lost is written again, at no cost to the budget."""
        cache, done = self._cache(), self._run.stages.get("generate")
        if damaged := cache.roll_back():
            note(f"{damaged} is damaged, so the teacher writes again from there.")
        if done and cache.written < done["tokens"]:
            with self._run.off_the_clock():
                allowance = Allowance(tokens=self._brief.tokens or done["tokens"])
                done["tokens"] = self._write(allowance)["tokens"]
            self._run.save()

    def _write(self, allowance: Allowance) -> dict[str, Any]:
        job, brief, shape = self._job, self._brief, self._job.candidate.shape
        offloaded = gpu_layers_for(brief.placement.device, brief.placement.gpu_layers)
        return generate(
            brief.teacher,
            self._tokenizer() if brief.teacher_url else Model(self._target, gpu_layers=offloaded),
            job.data.training,
            self._cache(),
            allowance,
            placement=brief.placement,
            seed=job.trial.seed,
            layers=shape.target_layers if isinstance(shape, HeadShape) else (),
            url=brief.teacher_url,
        )

    def _prune(self) -> dict[str, Any]:
        """Makes the untrained student."""
        job, cache, target = self._job, self._cache(), self._tokenizer()
        if job.candidate.method in plan.HEAD_SHAPES:
            return self._first_head(cache.split()[0], target)
        source, shape = job.candidate.source, job.candidate.shape
        if job.candidate.method == "align":
            self._write_untrained(*in_vocabulary(target, source, shape, source.read), target)
            return {}
        rows = source_rows(target.vocabulary.tokens, vocabulary_of(source.path).tokens)
        samples = first_tokens(cache.split()[0], plan.calibration_tokens(cache.written, shape))
        samples = renumbered(samples, rows) if job.start else samples
        made = cut(source, shape, samples, self._device, self._folder, job.trial.seed)
        self._write_untrained(*in_vocabulary(target, source, made.shape, made.read), target)
        return made.summary()

    def _first_head(self, samples: list[Sample], target: Model) -> dict[str, Any]:
        teacher, method = self._brief.teacher, self._job.candidate.method
        shape = plan.HEAD_SHAPES[method](replace(teacher.shape, vocab=target.vocab_size))
        uses = token_uses(samples, teacher.shape.vocab)[: shape.vocab]
        draft_ids = np.array(common_tokens(vocabulary_keys(self._target), shape.draft_vocab, uses))
        start = first_heads if method == "medusa" else first_head
        read = start(teacher, shape, draft_ids, samples, self._device, self._job.trial.seed)
        self._write_untrained(shape, read, target, draft_ids)
        return {}

    def _write_untrained(
        self, shape: Shape, read: Read, target: Model, draft_ids: np.ndarray | None = None
    ) -> None:
        write_student(
            self._folder / "untrained",
            self._job.candidate.family,
            shape,
            read,
            target,
            self._vocabulary,
            draft_ids,
        )

    def _train(self) -> dict[str, Any]:
        # transformers takes seconds to import, and only this stage needs it.
        from distill.pipeline.train import Course, train

        job, cache = self._job, self._cache()
        self._drop_damaged_checkpoint()
        course = Course(
            method="heal" if job.candidate.heals else job.candidate.method,
            start=self._start(),
            checkpoint=self._folder / CHECKPOINT,
            end=self._folder / "student",
            cache=cache,
            copying_channels=self._run.stages["prune"].get("copying_channels"),
            accumulate=job.accumulate,
            placement=self._brief.placement,
            seed=job.trial.seed,
        )
        tokens = self._brief.tokens and PASSES[job.candidate.method] * sum(
            map(len, cache.split()[0])
        )
        step = 1 / job.plan["machine"]["plain_tokens_per_second"]
        seconds = self._seconds_until(1) - measuring_seconds(self._budget, step)
        return team.together(train, course, allowance=Allowance(seconds, tokens, self._run.save))

    def _drop_damaged_checkpoint(self) -> None:
        try:
            if (saved := self._folder / CHECKPOINT).exists():
                checkpoint.verify(saved)
        except Damaged as error:
            note(f"{error} Training starts again.")
            remove_checkpoint(self._folder)
            self._run.restart_stage()

    def _start(self) -> Path:
        """A later round trains a copy, since a resumed stage must find its start unchanged."""
        if not self._run.state["rounds"]:
            return self._folder / "untrained"
        if not (copy := self._round_start).exists():
            with atomic(copy) as scratch:
                shutil.copytree(self._folder / "student", scratch)
        return copy

    def _export(self) -> dict[str, Any]:
        brief, (samples, held_out) = self._brief, self._cache().split()
        judged = int(np.clip(brief.seconds or (brief.tokens or 0) / 50, *_JUDGED))
        files = self._folder / "student", self._folder / "draft.gguf"
        options: dict[str, Any] = {
            "name": f"Draft for {short_name(brief.teacher.name)}",
            # After a deep cut, the first token's state is too sensitive to rounding in these.
            "f16_layers": 2 if self._run.stages["prune"].get("copying_channels") else 0,
        }
        if brief.loads_target:
            texts = samples, first_tokens(held_out, judged)
            results = pack(*files, self._target, brief.quant, texts, brief.placement, **options)
        else:
            results = pack_unmeasured(*files, self._vocabulary, brief.quant, **options)
        remove_checkpoint(self._folder)
        for number in range(len(self._run.state["rounds"])):
            remove(self._folder / f"start-{number + 1}")
        return results

    def _eval(self) -> dict[str, Any]:
        job = self._job
        own: dict[str, Source] = {"draft.gguf": self._folder / "draft.gguf"}
        drafts = own | {
            f"./{name}" if name in own else name: path for name, path in self._rivals.items()
        }
        seconds = self._brief.seconds and self._seconds_until(1)
        report = measure(
            (self._target.name, self._target),
            drafts,
            job.prompts,
            job.trial,
            self._brief.placement,
            seconds,
        )
        write_json(self._folder / "report.json", report)
        return {"inputs": self._eval_inputs()}

    def _forget_what_is_stale(self) -> None:
        """A stage is done again if what it made is needed and lost, or its inputs have changed."""
        stages = self._run.stages
        for stage, made in (("export", "draft.gguf"), ("train", "student"), ("prune", "untrained")):
            if stage in stages and _is_whole(self._folder / made):
                break
            if stage == "prune" and self._run.state["rounds"]:  # it goes on from the student
                if _is_whole(self._folder / "student") or _is_whole(self._round_start):
                    break
                raise DistillError(f"{self._folder} has lost its student. Choose another --out.")
            self._run.forget(stage)
        measured = stages.get("eval", {}).get("inputs") == self._eval_inputs()
        if not (measured and "export" in stages and (self._folder / "report.json").exists()):
            self._run.forget("eval")

    def _eval_inputs(self) -> str:
        job = self._job
        files = (Path(name).expanduser() for name in job.rivals if name not in FILELESS)
        prints = [model_fingerprint(path) for path in files if path.exists()]
        placement = repr(self._brief.placement)
        return digest(job.rivals, repr(job.prompts), repr(job.trial), placement, *prints)

    def _tokenizer(self) -> Model:
        if self._target.exists():
            return Model(self._target, vocab_only=True)
        return tokenizer_of(self._vocabulary)

    def _cache(self) -> Cache:
        job = self._job
        fingerprint = digest(self._run.state["fingerprints"], job.trial.seed)
        bound = job.plan["cache_limit_bytes"]
        return Cache(self._folder / "cache", fingerprint, job.candidate.features, bound)

    @property
    def _round_start(self) -> Path:
        return self._folder / f"start-{len(self._run.state['rounds'])}"

    @property
    def _budget(self) -> float:
        """A run that was given more shares out only the addition."""
        return (self._brief.seconds or 0) - seconds_before(self._run.state)

    def _seconds_until(self, share: float) -> float:
        return seconds_before(self._run.state) + share * self._budget - self._run.seconds

    def _summary(self) -> dict[str, Any]:
        job, state = self._job, self._run.state
        stages = {name: state["stages"][name] for name in STAGES if name in state["stages"]}
        return {
            "folder": str(self._folder),
            "name": self._brief.teacher.name,
            "method": job.candidate.method,
            "teacher": self._brief.teacher.shape.summary(),
            "student": job.candidate.shape.summary(),
            "seconds": seconds_before(state) + sum(stage["seconds"] for stage in stages.values()),
            "stages": stages,
            "rounds": state["rounds"],
            "plan": job.plan,
            "prompts": "data" if job.prompts[0] in job.data.held_out else "other",
        }


def _is_whole(model: Path) -> bool:
    try:
        if model.is_dir():
            Weights(model).verify()
        else:
            open_gguf(model)
    except (DistillError, OSError):
        return False
    return True
