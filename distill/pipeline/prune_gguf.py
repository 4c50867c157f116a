"""Cuts a GGUF into a GGUF, and writes its report beside it. None of this needs torch."""

from functools import partial
from pathlib import Path

from distill.families.metadata import active_shape
from distill.formats.cache import Cache
from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.pruning import Pruned
from distill.formats.samples import Sample
from distill.generate.filling import fill_with
from distill.generate.on_engine import engine_writer
from distill.llamacpp import Model
from distill.pipeline.prune_report import (
    compare,
    compared,
    require_replaceable_report,
    write_report,
)
from distill.pruning.choosing.gguf_cuts import Chooser
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.job import PruneJob, workspace
from distill.pruning.texts import Texts
from distill.pruning.to_gguf import cut_gguf, require_whole_periods
from distill.templates.template import Template
from distill.util.budget import Allowance
from distill.util.files import digest, fingerprint, link_or_copy
from distill.util.machine import require_disk
from distill.util.privacy import make_private
from distill.util.progress import progress

_BRIEF = 96  # tokens. Many short texts show more of the experts than a few long ones.


def prune_gguf(file: GGUFFile, layers: int, job: PruneJob, out: Path) -> Pruned:
    if not job.dropped:
        require_whole_periods(file, layers)
    require_replaceable_report(folder := out.with_suffix(".report"))
    require_disk((1 + job.compare) * gguf_bytes(teacher := file.parts[0]), out)
    with workspace(out) as work:
        report, texts = _cut(teacher, layers, job, work, cut := work / ".cut.partial")
        if job.compare:
            compare(report, partial(compared, teacher, cut, texts, job, work))
        if job.is_private and report.repair != "none":
            make_private(cut)
        write_report(report, job, teacher, out, folder, folder)
        link_or_copy(cut, out)
    return report


def _cut(source: Path, layers: int, job: PruneJob, work: Path, path: Path) -> tuple[Pruned, Texts]:
    teacher = job.placement.load(source)
    teacher.require_causal()
    texts = job.texts(teacher)
    key = digest(fingerprint(teacher.file.parts))
    judge = GGUFJudge(teacher, job.placement.threads, work / key)

    def split() -> tuple[list[Sample], list[Sample]]:
        if job.text:
            return job.split(texts, job.corpus_samples(texts, teacher))
        text_key = digest(key, job.text_key)
        return job.split(texts, _written(teacher, job, Cache(work / text_key, text_key)))

    with progress("prune") as advance:
        chooser = Chooser(judge, texts.choosing, split, job.seed, advance)
        report = cut_gguf(chooser, layers, texts, job, path, advance)
        advance(1, f"{report.student.layers} layers")
    return report, texts


def _written(teacher: Model, job: PruneJob, cache: Cache) -> list[Sample]:
    cache.roll_back()
    if cache.written < 0.8 * job.tokens:
        shape = active_shape(teacher.file)
        writer = engine_writer(teacher, shape, job.placement.threads, job.tokens)
        prompts, allowance = job.data.training, Allowance(tokens=job.tokens)
        template, documents = Template(teacher, thinking=False), 1 if len(prompts) else 3
        fill_with(writer, template, prompts, cache, allowance, job.seed, documents, brief=_BRIEF)
    return list(cache.samples())
