"""Cuts the layers and experts of a GGUF of any architecture, into a GGUF."""

from pathlib import Path

from distill.families.metadata import file_summary
from distill.formats.gguf_file import GGUFFile, Tensor
from distill.formats.pruning import FORMAT, Pruned
from distill.llamacpp import Model
from distill.llamacpp.layers.cutting import period_of, write_without
from distill.llamacpp.layers.proof import fault_of
from distill.pruning.choosing.gguf_cuts import Chooser, Cut
from distill.pruning.choosing.search import excerpts, shares
from distill.pruning.dropping import bounds, show_layers, spans
from distill.pruning.job import PruneJob, warnings_for
from distill.pruning.repair.in_gguf import Bridges, Changes
from distill.pruning.texts import Texts, counted
from distill.util.errors import DistillError
from distill.util.progress import Advance

_WAY_OUT = "Cut less, or cut it into a folder, which takes a --budget."
_WORTH_KEEPING = 0.95  # of the plain cut's KL. A smaller gain may not hold on other text.
_SHRINKAGES = (0.1, 0.5, 2.5)


def cut_gguf(
    chooser: Chooser, layers: int, texts: Texts, job: PruneJob, path: Path, advance: Advance
) -> Pruned:
    """Keeps so many `layers`, unless the job has a size."""
    judge = chooser.judge
    teacher = judge.bypass.model
    file = teacher.file
    count = file.depth - layers
    if count and not job.dropped:
        advance(0, "checking that llama.cpp can run such a cut")
        middle = layers // 2 + 1
        _write_first_sound(teacher, [Cut(frozenset(range(middle, middle + count)))], path)
    if job.size:
        cuts = chooser.of_size(job.size)
    else:
        experts = chooser.experts(job.experts) if job.experts else {}
        cuts = [
            Cut(own, experts) for own in ([job.dropped] if job.dropped else chooser.layers(count))
        ]
    advance(0.8, "writing")
    cut = _write_first_sound(teacher, cuts, path)
    scores = {
        "teacher": judge.score(frozenset(), texts.reporting),
        "plain": judge.score(cut.dropped, texts.reporting, cut.experts),
    }
    if job.repair and cut.dropped and (changed := _repair(chooser, cut, advance)):
        write_without(file, teacher.windowed, cut.dropped, path, cut.experts, changed)
        changes = Changes.between(file, changed)
        scores["repaired"] = judge.score(cut.dropped, texts.reporting, cut.experts, changes)
    before, *_, after = scores.values()
    return Pruned(
        format=FORMAT,
        out="",
        teacher=file_summary(file),
        student=file_summary(GGUFFile(path)),
        layer_importance=shares(chooser.search.importance)
        if cut.dropped and not job.dropped
        else [],
        spans=bounds(spans(file.depth, cut.dropped)),
        copying_channels=None,
        repair="bridged" if "repaired" in scores else "none",
        dropped=sorted(cut.dropped),
        plain_dropped=sorted(cut.dropped),
        text=str(job.text) if job.text else None,
        scored_tokens=counted(texts.reporting),
        scores=scores,
        perplexity={"before": before.perplexity, "after": after.perplexity},
        trained_tokens=0,
        warnings=warnings_for(before, after, _WAY_OUT),
        experts=chooser.thinning(cut),
        candidates=chooser.candidates,
    )


def require_whole_periods(file: GGUFFile, layers: int) -> None:
    period = period_of(file)
    if spare := (file.depth - layers) % period:
        near = [n for n in (layers + spare - period, layers + spare) if 0 < n < file.depth]
        fix = f"Give --layers {' or '.join(map(str, near))}." if near else "Use a deeper model."
        raise DistillError(
            f"the layers of a {file.architecture} are of kinds that llama.cpp tells by their "
            f"numbers, so they can go only {period} at a time. {fix}"
        )


def _repair(chooser: Chooser, cut: Cut, advance: Advance) -> dict[str, Tensor]:
    """Gives the refitted tensors, if they still help once they are quantised."""
    judge = chooser.judge
    file = judge.bypass.model.file
    fitting, held_out = chooser.texts
    if not (bridges := Bridges(judge.bypass, cut.dropped, cut.experts, fitting, advance)):
        return {}
    advance(0.9, "comparing the repairs")
    best = min(
        map(bridges.changes, _SHRINKAGES),
        key=lambda own: judge.score(cut.dropped, excerpts(held_out), cut.experts, own).kl,
    )
    changed = bridges.tensors(best)
    score = judge.score(cut.dropped, held_out, cut.experts, Changes.between(file, changed))
    return changed if score.kl < _WORTH_KEEPING * chooser.loss(cut) else {}


def _write_first_sound(teacher: Model, cuts: list[Cut], path: Path) -> Cut:
    for cut in cuts:
        write_without(teacher.file, teacher.windowed, cut.dropped, path, cut.experts)
        if not (fault := fault_of(teacher.file.parts[0], cut.dropped, path, cut.experts)):
            return cut
    if not cut.dropped:
        raise DistillError(f"{teacher.name} can't do with fewer experts: {fault}. Give --layers.")
    period = period_of(teacher.file)
    fix = (
        f"Drop {period} adjacent layers at a time" if period > 1 else "Try other layers with --drop"
    )
    raise DistillError(
        f"{teacher.name} can't do without layers {show_layers(cut.dropped)}: {fault}. "
        f"{fix}, or cut it into a folder."
    )
