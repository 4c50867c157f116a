from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.data.split import Data
from distill.eval.report.pruning import require_replaceable_plot, write_plot
from distill.export.hf_tokenizer import require_rebuilt_exactly
from distill.export.tokenizer import tokenizer_of
from distill.families.shape import Shape
from distill.formats.config import train_settings
from distill.formats.pruning import Analysis
from distill.llamacpp import place
from distill.models.locating import locate_config
from distill.models.weights import Weights, open_gguf, open_model
from distill.options import PruneOptions, command, listed
from distill.pruning.analysis import analyse_folder, analyse_gguf
from distill.pruning.dropping import Dropped, kept_count, parse_layers, require_kinds_kept
from distill.pruning.job import PruneJob
from distill.pruning.needs import distilling_work, pruning_work
from distill.pruning.shapes import narrower, student_shape
from distill.pruning.texts import read_corpus
from distill.pruning.to_gguf import prune_gguf
from distill.train.trackers import known_trackers
from distill.util.errors import DistillError, require_extra
from distill.util.machine import require_disk, require_memory
from distill.util.units import parse_count, parse_duration

_WIDTHS = ("width", "heads", "kv_heads", "ffn")
_RIVALS = {
    "size": ("layers", "drop", *_WIDTHS),
    "layers": ("drop",),
    "text": ("data",),
    "analyse": ("size", "drop", "budget", "data", *_WIDTHS),
}


@command(PruneOptions)
def prune_model(options: PruneOptions) -> dict[str, Any]:
    """Cuts `teacher` into the transformers folder `out`, or a GGUF's depth into the GGUF `out`.

    The repair is fitted on `tokens` of the corpus `text`, or else of text that the teacher writes,
    answering the prompts in `data` first. Returns both shapes, `layer_importance`, and `scores` on
    held-out text. With `analyse` it only measures the layers, and `out` is a plot or None.
    `config`, `train` and `log_with` are as in `run`.
    """
    teacher, analyse, drop, seed = options.teacher, options.analyse, options.drop, options.seed
    given = {name for name, value in vars(options).items() if value not in (None, (), [], {})}
    _require_one_request(given if analyse else given - {"analyse"})
    path = None if options.out is None else Path(options.out).expanduser()
    _require_free(path, analyse)
    to_gguf = bool(path and path.suffix.lower() == ".gguf")
    corpus = None if options.text is None else Path(options.text).expanduser()
    job = PruneJob(
        dropped=None,
        repair=options.repair,
        tokens=parse_count(options.tokens),
        budget=None if options.budget is None else parse_duration(options.budget),
        placement=place(options.device, options.threads, options.gpu_layers, 0),
        seed=abs(seed),
        train=train_settings(options.train or {}),
        trackers=known_trackers(listed(options.log_with)),
        data=Data(listed(options.data)),
        text=corpus,
        corpus=read_corpus(corpus, seed) if corpus else [],
    )
    for recording in job.data.recordings:
        raise DistillError(f"{recording.folder} is a recording. Give prune a file of prompts.")
    source = locate_config(teacher)
    if to_gguf:
        _require_depth_cut_of_a_gguf(teacher, source, given)
    if source.is_file() and (to_gguf or analyse):
        file = open_gguf(source)
        job = replace(job, dropped=None if drop is None else parse_layers(drop, file.depth))
        kept = kept_count(file.depth, options.layers, job.dropped)
        if analyse or not path:
            return _plotted(analyse_gguf(file, file.depth - kept, job), path)
        return prune_gguf(file, kept, job, path).to_json()

    while True:  # The weights may show another shape than their config.
        weights = open_model(teacher)
        big = weights.shape
        job = replace(job, dropped=None if drop is None else parse_layers(drop, big.layers))
        small = _shape(weights, options, job.dropped)
        if path and not analyse:
            _require_room(big, small, job, path)
        require_extra("train", "pruning")
        tokenizer = tokenizer_of(teacher, exact=True)
        if weights.gguf:
            require_rebuilt_exactly(tokenizer)
        if not weights.fetch():
            break
    if analyse or not path:
        return _plotted(analyse_folder(weights, big.layers - small.layers, job), path)

    from distill.pipeline.prune_folder import prune_folder

    return prune_folder(weights, small, job, path).to_json()


def _plotted(report: Analysis, out: Path | None) -> dict[str, Any]:
    if out:
        report.out = str(out)
        write_plot(report, out)
    return report.to_json()


def _require_one_request(given: set[str]) -> None:
    if not given & {"size", "layers", "drop", "analyse", *_WIDTHS}:
        raise DistillError(
            "say what to cut: give one of --size and --layers, such as --size 25%, "
            "or --drop, --width, --heads or --ffn."
        )
    if given & {"train", "log_with"} and "budget" not in given:
        raise DistillError("[train] and --log-with are for distilling. Give --budget too.")
    for name, rivals in _RIVALS.items():
        if name in given and (both := [rival for rival in rivals if rival in given]):
            raise DistillError(f"give one of --{name} and --{both[0].replace('_', '-')}, not both.")


def _require_free(out: Path | None, analyse: bool) -> None:
    if not out and not analyse:
        raise DistillError("give --out: a new folder, or a new .gguf for a GGUF's depth cut.")
    if out and analyse:
        require_replaceable_plot(out)
    elif (
        out
        and out.exists()
        and (out.is_file() or out.suffix.lower() == ".gguf" or any(out.iterdir()))
    ):
        raise DistillError(f"{out} exists and is not empty. Choose another --out.")


def _require_depth_cut_of_a_gguf(teacher: str | Path, source: Path, given: set[str]) -> None:
    fix = "Give a folder as --out, and convert that with: distill export"
    if not source.is_file():
        raise DistillError(f"only a GGUF can be cut into a GGUF, and {teacher} is not one. {fix}")
    if others := sorted(given & {"size", "budget", "data", *_WIDTHS}):
        flag = others[0].replace("_", "-")
        raise DistillError(
            f"a GGUF's weights are copied as they are, which rules out --{flag}. {fix}"
        )


def _shape(teacher: Weights, options: PruneOptions, dropped: Dropped | None) -> Shape:
    big = teacher.shape
    if options.size is not None:
        return student_shape(teacher.family, big, options.size)
    if dropped:
        require_kinds_kept(big, dropped)
    narrow = narrower(teacher.family, big, *(getattr(options, name) for name in _WIDTHS))
    return replace(narrow, layers=kept_count(big.layers, options.layers, dropped))


def _require_room(teacher: Shape, student: Shape, job: PruneJob, out: Path) -> None:
    if student == teacher:
        raise DistillError("the teacher already has that shape. Give a smaller number.")
    work = pruning_work(teacher, student, job.tokens if job.repair else 1024, repair=job.repair)
    require_memory(work.memory, "pruning", "Cut more, lower --tokens, or give --no-repair.")
    require_disk(work.disk, out)
    if job.budget:
        work = distilling_work(teacher, student)
        require_memory(work.memory, "distilling", "Leave out --budget, or cut more.")
        require_disk(work.disk, out)
