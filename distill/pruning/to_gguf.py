"""Cuts the depth of a GGUF of any architecture, into a GGUF."""

from pathlib import Path

from distill.families.metadata import file_summary
from distill.formats.gguf_file import GGUFFile, gguf_bytes
from distill.formats.pruning import FORMAT, Pruned
from distill.llamacpp import Model
from distill.llamacpp.layers.cutting import period_of, write_without
from distill.llamacpp.layers.proof import fault_of
from distill.pruning.choosing.gguf_judge import GGUFJudge
from distill.pruning.choosing.search import shares
from distill.pruning.dropping import Dropped, bounds, show_layers, spans
from distill.pruning.job import PruneJob, warnings_for, workspace
from distill.pruning.texts import counted
from distill.util.errors import DistillError
from distill.util.files import digest, fingerprint, link_or_copy
from distill.util.machine import require_disk
from distill.util.progress import progress

_WAY_OUT = "Keep more layers, or cut it into a folder, which is repaired and takes a --budget."


def prune_gguf(file: GGUFFile, layers: int, job: PruneJob, out: Path) -> Pruned:
    count = file.depth - layers
    if not job.dropped:
        _require_whole_periods(file, layers)
    require_disk(gguf_bytes(file.parts[0]), out)
    teacher = job.placement.load(file.parts[0])
    teacher.require_causal()
    texts = job.texts(teacher)
    importance: list[float] = []
    with workspace(out) as work, progress("prune") as advance:
        trial = work / ".cut.partial"
        judge = GGUFJudge(teacher, job.placement.threads, work / digest(fingerprint(file.parts)))
        if job.dropped:
            ranked = [job.dropped]
        else:
            advance(0, "checking that llama.cpp can run such a cut")
            middle = layers // 2 + 1
            _write_first_sound(teacher, [frozenset(range(middle, middle + count))], trial)
            search = judge.search(texts.choosing, advance)
            importance = shares(search.importance)
            ranked = judge.ranked(search.finalists(count), texts.choosing, advance)
        advance(0.9, "writing")
        dropped = _write_first_sound(teacher, ranked, trial)
        before, after = (judge.score(gone, texts.reporting) for gone in (frozenset(), dropped))
        link_or_copy(trial, out)
        advance(1, f"without {show_layers(dropped)}")
    return Pruned(
        format=FORMAT,
        out=str(out),
        teacher=file_summary(file),
        student=file_summary(GGUFFile(out)),
        layer_importance=importance,
        spans=bounds(spans(file.depth, dropped)),
        copying_channels=None,
        repair="none",
        dropped=sorted(dropped),
        plain_dropped=sorted(dropped),
        text=str(job.text) if job.text else None,
        scored_tokens=counted(texts.reporting),
        scores={"teacher": before, "plain": after},
        perplexity={"before": before.perplexity, "after": after.perplexity},
        trained_tokens=0,
        warnings=warnings_for(before, after, _WAY_OUT),
    )


def _require_whole_periods(file: GGUFFile, layers: int) -> None:
    period = period_of(file)
    if spare := (file.depth - layers) % period:
        near = [n for n in (layers + spare - period, layers + spare) if 0 < n < file.depth]
        fix = f"Give --layers {' or '.join(map(str, near))}." if near else "Use a deeper model."
        raise DistillError(
            f"the layers of a {file.architecture} are of kinds that llama.cpp tells by their "
            f"numbers, so they can go only {period} at a time. {fix}"
        )


def _write_first_sound(teacher: Model, drops: list[Dropped], path: Path) -> Dropped:
    for dropped in drops:
        write_without(teacher.file, teacher.windowed, dropped, path)
        if not (fault := fault_of(teacher.file.parts[0], dropped, path)):
            return dropped
    period = period_of(teacher.file)
    fix = (
        f"Drop {period} adjacent layers at a time" if period > 1 else "Try other layers with --drop"
    )
    raise DistillError(
        f"{teacher.name} can't do without layers {show_layers(dropped)}: {fault}. "
        f"{fix}, or cut it into a folder."
    )
