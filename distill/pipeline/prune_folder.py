"""Cuts and repairs a model into a transformers folder, and distils it if there is a budget."""

import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from distill.compute.device import open_device, release_memory
from distill.export.cached import as_gguf
from distill.export.convert import convert, tensor_types
from distill.export.tokenizer import tokenizer_of
from distill.families.shape import Shape
from distill.formats.cache import Cache
from distill.formats.pruning import FORMAT, Comparison, Pruned, Score
from distill.formats.quant import Q8_0, QUANTS
from distill.formats.run import TrainSettings
from distill.formats.rundir import CHECKPOINT, LOGS, remove_checkpoint, require_same_training
from distill.formats.samples import Sample, opening_of
from distill.generate.generate import fill_cache
from distill.generate.given import store
from distill.generate.reading import LlamaCppReader, Reader
from distill.llamacpp import Model
from distill.models.fingerprint import model_fingerprint
from distill.models.weights import Weights
from distill.pipeline.prune_report import REPORT, compare, compared, write_report
from distill.pruning.choosing.gguf_cuts import Chooser, Cut
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.choosing.judge import Judge
from distill.pruning.cut import Request, cut
from distill.pruning.dropping import Dropped
from distill.pruning.job import PruneJob, warnings_for, workspace
from distill.pruning.shapes import is_narrower
from distill.pruning.students import Refitted, Shortened, Thinned
from distill.pruning.texts import as_sample, counted
from distill.pruning.writing import write_cut
from distill.train.divergence import Diverged
from distill.train.learner import Learner
from distill.train.metrics import Metrics
from distill.train.recipe import Recipe
from distill.train.stream import Stream
from distill.train.trainer import Judges, Trainer
from distill.util.budget import Allowance
from distill.util.errors import DistillError
from distill.util.files import atomic, digest, link_or_copy, read_json, write_json
from distill.util.progress import note, progress

_RATE = 2e-3
_SEAM_RATE = 3.5e-3
_TEXT_SHARE = 0.25  # of the time that is left after the cut


def prune_folder(teacher: Weights, shape: Shape, job: PruneJob, out: Path) -> Pruned:
    with workspace(out) as work:
        stages = _Stages(teacher, shape, job, work)
        student, report = stages.cut()
        if job.budget:
            student = stages.distil(student, report, job.budget, out)
        before, *_, after = report.scores.values()
        more = "Give a larger --budget" if job.budget else "Distil it with --budget 20m or more"
        report.perplexity = {"before": before.perplexity, "after": after.perplexity}
        report.warnings = warnings_for(before, after, f"{more}, or cut less.")
        if job.compare:
            compare(report, partial(stages.compared, student))
        with atomic(out, private=job.is_private) as result:
            write_report(report, job, teacher.path, out, out, result)
            for file in filter(Path.is_file, student.rglob("*")):
                link_or_copy(file, result / file.relative_to(student))
    return report


class _Stages:
    """Each stage keeps its result under a name that follows from all that it depends on."""

    def __init__(self, teacher: Weights, shape: Shape, job: PruneJob, work: Path) -> None:
        self._teacher = teacher
        self._shape = shape
        self._job = job
        self._device = open_device(job.placement)
        self._tokenizer = tokenizer_of(teacher.path)
        self._texts = job.texts(self._tokenizer)
        self._reporting = self._within(self._texts.reporting)
        text_key = digest(model_fingerprint(teacher.path), job.text_key)
        self._cache = Cache(work / text_key, text_key)
        self._cache.roll_back()
        choices = [shape.summary().to_json(), sorted(job.dropped or ()), job.repair, job.tokens]
        choices += filter(None, [job.size])
        self._folder = work / digest(text_key, *choices)
        self._folder.mkdir(exist_ok=True)
        self._clock = self._folder / "clock.json"
        self._zero = job.began - (read_json(self._clock)["seconds"] if self._clock.exists() else 0)

    def cut(self) -> tuple[Path, Pruned]:
        folder = self._folder / "cut"
        if (stored := self._folder / REPORT).exists():
            return folder, Pruned.model_validate(read_json(stored))
        job = self._job
        teacher = self._teacher
        needs_text = job.repair or job.size or is_narrower(teacher.shape, self._shape)
        samples, held_out = self._split(self._calibration() if needs_text else [])
        base, shape, gone = teacher, self._shape, job.dropped
        chosen: dict[str, Any] = {}
        if job.size or shape.experts < teacher.shape.experts:
            base, shape, gone, chosen = self._thinned(samples, held_out)
        where = self._device, self._folder
        made = cut(Request(base, shape, samples, held_out, *where, job.seed, gone, job.repair))
        write_cut(folder, base, made.student, self._tokenizer)
        written = Weights(folder)
        repaired = made.student is not made.plain
        models = {"plain": made.plain, "repaired": written} if repaired else {"plain": written}
        with progress("score") as advance:
            advance(0, f"{counted(self._reporting)} tokens")
            students = [Shortened(teacher), *models.values()]
            scores = Judge(teacher, self._device).scores(students, self._reporting)
        merged = isinstance(made.student, Refitted)
        dropped = made.student.dropped if isinstance(made.student, Shortened) else made.dropped
        report = Pruned(
            format=FORMAT,
            out="",
            teacher=teacher.shape.summary(),
            student=shape.summary(),
            **made.result.to_json(),
            repair="refitted" if merged else "bridged" if repaired else "none",
            dropped=sorted(job.dropped or (() if merged else dropped)),
            plain_dropped=sorted(made.dropped),
            text=str(job.text) if job.text else None,
            scored_tokens=counted(self._reporting),
            scores=dict(zip(["teacher", *models], scores, strict=True)),
            perplexity={},
            trained_tokens=0,
            warnings=[],
            **chosen,
        )
        write_json(stored, report.to_json())
        self._save_clock()
        return folder, report

    def compared(self, student: Path) -> Comparison:
        """The student is measured as a GGUF of the teacher's type, or both at Q8_0."""
        vars(self).pop("_target", None)
        release_memory()
        teacher, path = as_gguf(self._teacher.name), self._folder / ".student.partial"
        kind = next(iter(tensor_types(teacher))) if self._teacher.gguf else Q8_0.name
        convert(student, path, next((q for q in QUANTS.values() if q.type.name == kind), Q8_0))
        return compared(teacher, path, self._texts, self._job, self._folder)

    def _thinned(
        self, samples: list[Sample], held_out: list[Sample]
    ) -> tuple[Weights, Shape, Dropped | None, dict[str, Any]]:
        """Has llama.cpp choose the experts, and for a size the layers too.

        Gives the teacher with only those experts, what is left to cut, and the report's fields.
        """
        job, teacher, shape = self._job, self._teacher, self._shape
        judge = GGUFJudge(self._target, job.placement.threads, self._folder / "judged")
        with progress("experts") as advance:
            texts = self._within(self._texts.choosing), lambda: (samples, held_out)
            chooser = Chooser(judge, *texts, job.seed, advance)
            if job.size:
                best = chooser.of_size(job.size)[0]
                shape = replace(teacher.shape, layers=teacher.shape.layers - len(best.dropped))
            else:
                best = Cut(job.dropped or frozenset(), chooser.experts(shape.experts))
        if best.experts:
            write_cut(
                self._folder / "thinned", teacher, Thinned(teacher, best.experts), self._tokenizer
            )
            teacher = Weights(self._folder / "thinned")
        fields = {"experts": chooser.thinning(best), "candidates": chooser.candidates}
        shape = replace(shape, experts=teacher.shape.experts)
        return teacher, shape, best.dropped or None, fields

    def distil(self, start: Path, report: Pruned, budget: float, out: Path) -> Path:
        # Saving and scoring the result take about as long as this.
        end = self._zero + 0.975 * budget
        job = self._job
        checkpoint = self._folder / CHECKPOINT
        settings = self._train_settings(out)
        if not checkpoint.exists():
            if time.monotonic() > end:
                note("The cut took all of --budget, so it is not distilled. Give a larger one.")
                return start
            self._more_text(
                Allowance(_TEXT_SHARE * (end - time.monotonic()), saved=self._save_clock)
            )
        samples, held_out = self._split(list(self._cache.samples()))
        held_out = list(map(self._reader().scored, held_out))
        del self._target
        release_memory()
        learner, rate = self._learner(start, report)
        length = settings.length_within(learner.context)
        samples = [own[:length] for own in samples if own["role"][:length].any()]
        if not samples:
            raise DistillError(f"a length of {length} leaves no text to train on. Raise it.")
        stream = Stream(samples, opening_of(samples), length, job.seed)
        recipe = Recipe(rate, keeps_least_kl=True, settings=settings)
        trainer = Trainer(learner, stream, Judges(held_out, []), recipe, job.seed)
        allowance = Allowance(end - time.monotonic(), saved=self._save_clock)
        allowance.most_tokens = round(settings.passes * stream.rows) if settings.passes else None
        metrics = Metrics(self._folder, out.resolve().name, job.trackers)
        note(f"Until it is done, its metrics are in {metrics.path}")
        try:
            report.training = trainer.train(allowance, checkpoint, metrics)
        except Diverged as error:
            remove_checkpoint(self._folder)
            raise error.with_way_out("Give a lower learning_rate in --config.") from None
        report.trained_tokens = report.training.tokens
        learner.save(folder := self._folder / "distilled")
        del trainer, learner
        for log in filter(Path.is_file, [metrics.path, *(self._folder / LOGS).rglob("*")]):
            link_or_copy(log, folder / log.relative_to(self._folder))
        report.scores["distilled"] = self._score(folder)
        return folder

    def _train_settings(self, out: Path) -> TrainSettings:
        """Training that has a checkpoint is held to the settings that it began with."""
        settings, path = self._job.train, self._folder / "train.json"
        if (self._folder / CHECKPOINT).exists():
            was = TrainSettings.model_validate(read_json(path) if path.exists() else {})
            require_same_training(out, was, settings := settings.over(was))
        write_json(path, settings.to_json())
        return settings

    def _learner(self, start: Path, report: Pruned) -> tuple[Learner, float]:
        """Gives it with its rate. These import transformers' models, which takes long."""
        from distill.pruning.repair.seams import SeamLearner
        from distill.train.model import ModelLearner

        if report.repair == "refitted" or is_narrower(self._teacher.shape, Weights(start).shape):
            return ModelLearner(start, self._device), _RATE
        return SeamLearner(start, self._device, self._teacher, report.spans), _SEAM_RATE

    @cached_property
    def _target(self) -> Model:
        return self._job.placement.load(as_gguf(self._teacher.name))

    def _calibration(self) -> list[Sample]:
        tokens = self._job.tokens
        if self._job.text:
            return self._job.corpus_samples(self._texts, self._tokenizer)
        if self._cache.written < 0.8 * tokens:
            self._more_text(Allowance(tokens=tokens, saved=self._save_clock))
        return list(self._cache.samples())

    def _more_text(self, allowance: Allowance) -> None:
        job = self._job
        if job.text:
            return self._score_corpus(allowance)
        fill_cache(
            self._teacher,
            self._target,
            job.data.training,
            self._cache,
            allowance,
            placement=job.placement,
            seed=job.seed,
            documents=1 if len(job.data.training) else 2,
        )

    def _reader(self) -> Reader:
        return LlamaCppReader(self._target, self._job.placement.threads)

    def _score_corpus(self, allowance: Allowance) -> None:
        reader = self._reader()
        pieces = self._texts.rest[self._cache.passages :]
        samples = (self._within([as_sample(piece, self._tokenizer)]) for piece in pieces)
        store(([*map(reader.scored, own)] for own in samples), self._cache, allowance, "corpus")

    def _split(self, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        samples, held_out = self._job.split(self._texts, samples)
        return self._within(samples), self._within(held_out)

    def _within(self, samples: list[Sample]) -> list[Sample]:
        return [sample[: self._shape.context] for sample in samples]

    def _score(self, folder: Path) -> Score:
        judge = Judge(self._teacher, self._device)
        return judge.scores([Weights(folder)], self._reporting)[0]

    def _save_clock(self) -> None:
        write_json(self._clock, {"seconds": time.monotonic() - self._zero})
