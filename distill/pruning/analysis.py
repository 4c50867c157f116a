"""Measures what a model loses without each layer, and how it uses its experts."""

from distill.export.cached import as_gguf
from distill.export.tokenizer import tokenizer_of
from distill.families.metadata import file_summary
from distill.formats.gguf_file import GGUFFile
from distill.formats.pruning import FORMAT, Analysis
from distill.formats.record import ShapeSummary
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.experts import obstacle
from distill.models.weights import Weights
from distill.pruning.choosing.experts import usage_of
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.choosing.search import Search, shares
from distill.pruning.job import PruneJob
from distill.util.files import cache_home, scratch_folder
from distill.util.progress import Advance, progress


def analyse_gguf(file: GGUFFile, block: int, job: PruneJob) -> Analysis:
    teacher = job.placement.load(file.parts[0])
    teacher.require_causal()
    with scratch_folder(cache_home()) as scratch, progress("analyse") as advance:
        judge = GGUFJudge(teacher, job.placement.threads, scratch)
        search = judge.search(job.texts(teacher).choosing, advance)
        report = _analysis(search, file_summary(file), block)
        if not obstacle(file):
            report.expert_use = _expert_use(judge.bypass, job, advance)
        advance(1, f"{file.depth} layers")
    return report


def analyse_folder(teacher: Weights, block: int, job: PruneJob) -> Analysis:
    from distill.compute.device import open_device
    from distill.pruning.choosing.judge import Judge
    from distill.pruning.cut import layer_search

    with progress("analyse") as advance:
        advance(0, f"{teacher.shape.layers} layers")
        judge = Judge.quick(teacher, open_device(job.placement))
        search = layer_search(teacher, judge, job.texts(tokenizer_of(teacher.path)).choosing)
        report = _analysis(search, teacher.shape.summary(), block)
        if teacher.shape.experts:
            bypass = Bypass(job.placement.load(as_gguf(teacher.name)), job.placement.threads)
            report.expert_use = _expert_use(bypass, job, advance)
        return report


def _expert_use(bypass: Bypass, job: PruneJob, advance: Advance) -> list[list[float]]:
    texts = job.texts(bypass.model)
    samples = [*texts.choosing, *texts.reporting, *job.corpus_samples(texts, bypass.model)]
    sizes = usage_of(bypass, samples, advance).sizes[: bypass.model.file.depth]
    return [shares(layer) for layer in sizes.tolist()]


def _analysis(search: Search, teacher: ShapeSummary, block: int) -> Analysis:
    return Analysis(
        format=FORMAT,
        out=None,
        teacher=teacher,
        layer_importance=shares(search.importance),
        layer_kl=search.importance,
        block_size=block if block > 1 else None,
        block_kl=search.blocks(block) if block > 1 else [],
    )
