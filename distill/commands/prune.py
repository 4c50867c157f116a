from dataclasses import replace
from pathlib import Path
from typing import Any

from distill.data.split import Data
from distill.eval.report.pruning import require_replaceable_plot, write_plot
from distill.export.hf_tokenizer import require_rebuilt_exactly
from distill.export.tokenizer import tokenizer_of
from distill.families.metadata import file_summary
from distill.families.shape import Shape
from distill.formats.config import train_settings
from distill.formats.gguf_file import GGUFFile
from distill.formats.pruning import Analysis
from distill.llamacpp import place
from distill.llamacpp.layers.experts import require_count
from distill.models.locating import locate_config
from distill.models.weights import Weights, open_gguf, open_model
from distill.options import PruneOptions, command, listed
from distill.pipeline.prune_gguf import prune_gguf
from distill.pruning.analysis import analyse_folder, analyse_gguf
from distill.pruning.choosing.gguf_cuts import Sizes
from distill.pruning.dropping import Dropped, kept_count, parse_layers, require_kinds_kept
from distill.pruning.job import PruneJob, Size
from distill.pruning.needs import bytes_a_weight, distilling_work, pruning_work
from distill.pruning.shapes import kept_experts, narrower, student_shape, thinned_shape
from distill.pruning.texts import read_corpus
from distill.train.trackers import known_trackers
from distill.util.errors import DistillError, require_extra
from distill.util.machine import require_disk, require_memory
from distill.util.units import is_bytes, parse_bytes, parse_count, parse_duration, parse_size

_WIDTHS = ("width", "heads", "kv_heads", "ffn")
_RIVALS = {
    "size": ("layers", "drop", "experts", *_WIDTHS),
    "layers": ("drop",),
    "text": ("data",),
    "analyse": ("size", "drop", "experts", "budget", "data", *_WIDTHS),
}


@command(PruneOptions)
def prune_model(options: PruneOptions) -> dict[str, Any]:
    """Cuts `teacher` into the transformers folder `out`, or a GGUF into the GGUF `out`.

    The repair is fitted on `tokens` of the corpus `text`, or else of text that the teacher writes,
    answering the prompts in `data` first. Returns both shapes, `layer_importance`, and `scores` on
    held-out text, and unless `compare` is off, a `comparison` of what each model can do. With
    `analyse` it only measures the layers and experts, and `out` is a plot or None.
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
        name=str(teacher),
        dropped=None,
        experts=options.experts,
        size=None,
        repair=options.repair,
        compare=options.compare,
        tokens=parse_count(options.tokens),
        budget=None if options.budget is None else parse_duration(options.budget),
        placement=place(options.device, options.threads, options.gpu_layers, 0),
        seed=abs(seed),
        train=train_settings(options.train or {}),
        trackers=known_trackers(listed(options.log_with)),
        data=Data(listed(options.data), held_out_rows=None if options.compare else 0),
        text=corpus,
        corpus=read_corpus(corpus, seed) if corpus else [],
    )
    for recording in job.data.recordings:
        raise DistillError(f"{recording.folder} is a recording. Give prune a file of prompts.")
    source = locate_config(teacher)
    if to_gguf:
        _require_cut_of_a_gguf(teacher, source, given)
    if source.is_file() and (to_gguf or analyse):
        file = open_gguf(source)
        job = replace(job, dropped=None if drop is None else parse_layers(drop, file.depth))
        kept = kept_count(file.depth, options.layers, job.dropped)
        if analyse or not path:
            return _plotted(analyse_gguf(file, file.depth - kept, job), path)
        return prune_gguf(file, kept, _for_gguf(file, options, job), path).to_json()

    while True:  # The weights may show another shape than their config.
        weights = open_model(teacher)
        big = weights.shape
        job = replace(job, dropped=None if drop is None else parse_layers(drop, big.layers))
        small, size = _shape(weights, options, job.dropped)
        job = replace(job, size=size)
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
    if not given & {"size", "layers", "drop", "experts", "analyse", *_WIDTHS}:
        raise DistillError(
            "say what to cut: give one of --size and --layers, such as --size 25%, "
            "or --drop, --experts, --width, --heads or --ffn."
        )
    if given & {"train", "log_with"} and "budget" not in given:
        raise DistillError("[train] and --log-with are for distilling. Give --budget too.")
    for name, rivals in _RIVALS.items():
        if name in given and (both := [rival for rival in rivals if rival in given]):
            raise DistillError(f"give one of --{name} and --{both[0].replace('_', '-')}, not both.")


def _require_free(out: Path | None, analyse: bool) -> None:
    if not out and not analyse:
        raise DistillError("give --out: a new folder, or for a GGUF a new .gguf.")
    if out and analyse:
        require_replaceable_plot(out)
    elif (
        out
        and out.exists()
        and (out.is_file() or out.suffix.lower() == ".gguf" or any(out.iterdir()))
    ):
        raise DistillError(f"{out} exists and is not empty. Choose another --out.")


def _require_cut_of_a_gguf(teacher: str | Path, source: Path, given: set[str]) -> None:
    fix = "Give a folder as --out, and convert that with: distill export"
    if not source.is_file():
        raise DistillError(f"only a GGUF can be cut into a GGUF, and {teacher} is not one. {fix}")
    if others := sorted(given & {"budget", *_WIDTHS}):
        flag = others[0].replace("_", "-")
        raise DistillError(
            f"a GGUF's weights are copied as they are, which rules out --{flag}. {fix}"
        )


def _for_gguf(file: GGUFFile, options: PruneOptions, job: PruneJob) -> PruneJob:
    if options.experts is not None:
        require_count(file, job.name, options.experts)
    if (asked := options.size) is None:
        return job
    size = Size(parse_bytes(asked), True) if is_bytes(asked) else None
    size = size or Size(parse_size(asked, file_summary(file).parameters), False)
    Sizes(file, size).require_reachable(job.name)
    return replace(job, size=size)


def _shape(
    teacher: Weights, options: PruneOptions, dropped: Dropped | None
) -> tuple[Shape, Size | None]:
    """With a size, the cut is yet to be chosen among layers and experts. The shape is as large."""
    big = teacher.shape
    if (asked := options.size) is not None:
        if in_bytes := is_bytes(asked):
            asked = int(parse_bytes(asked) / bytes_a_weight(teacher))
        wanted = parse_size(asked, big.parameters)
        if thinned := thinned_shape(big, wanted):
            return thinned, Size(wanted, False)
        return student_shape(teacher.family, big, asked, at_most=in_bytes), None
    if dropped:
        require_kinds_kept(big, dropped)
    narrow = narrower(teacher.family, big, *(getattr(options, name) for name in _WIDTHS))
    experts = kept_experts(big, options.experts)
    return replace(
        narrow, layers=kept_count(big.layers, options.layers, dropped), experts=experts
    ), None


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
