"""The last stage measures the draft beside its rivals. Every run then ends by reporting."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from distill.compute.device import release_memory
from distill.data.prompts import Encoder, built_in_prompts
from distill.engine.drafts import DraftSource
from distill.eval.choosing import chosen_draft
from distill.eval.measure import measure
from distill.eval.report.card import write_card
from distill.eval.report.page import write_page
from distill.formats.migrations import migrate_report
from distill.formats.record import ShapeSummary
from distill.formats.report import FORMAT, Report, RunSummary, Unfinished
from distill.formats.run import Evaluated, RunState
from distill.formats.rundir import DRAFT, FASTEST
from distill.models.fingerprint import model_fingerprint
from distill.models.hub import hub_id
from distill.models.lineage import base_models
from distill.models.weights import Weights, is_whole, licence_of
from distill.pipeline.job import Job
from distill.pipeline.sharing import share
from distill.templates.template import Template
from distill.util.files import check_format, digest, read_json, write_json
from distill.util.progress import note

_GENERAL_SHARE = 0.25  # of the time, where the user has text of their own


def evaluate(job: Job, state: RunState, seconds: float | None) -> Evaluated:
    config = job.config
    inputs = eval_inputs(job, state)
    target = job.target.name, job.target
    drafts = _drafts(replace(job, rivals=[*job.start, *job.rivals]), state)
    own = own_files(state)
    starts = [name for name in drafts if name not in own]
    if job.candidate.method.improves and job.candidate.source.name in starts:
        starts = [job.candidate.source.name]
    measured = partial(measure, target, config=job.eval_config, placement=config.placement)
    general = built_in_prompts()
    has_both = config.has_own_text and job.prompts[0] not in general
    first = seconds and seconds * (1 - _GENERAL_SHARE * has_both)
    report = measured(drafts, job.prompts, seconds=first, compared=[own[-1], *starts])
    if has_both and report.gain:
        release_memory()
        pair = {name: drafts[name] for name in (own[-1], report.gain.start)}
        rest = seconds and seconds * _GENERAL_SHARE
        report.general_gain = measured(pair, general, seconds=rest, compared=[*pair]).gain
    write_json(config.folder / "report.json", report.to_json(), private=job.is_report_private)
    return Evaluated(inputs=inputs)


def own_files(state: RunState) -> list[str]:
    return [DRAFT, FASTEST] if state.stages.export and state.stages.export.fastest else [DRAFT]


def _drafts(job: Job, state: RunState) -> dict[str, DraftSource]:
    own = own_files(state)
    layers = job.config.placement.draft_gpu_layers
    drafts = {name: DraftSource(job.config.folder / name, layers) for name in own}
    for name, source in rival_sources(job).items():
        drafts[f"./{name}" if name in own else name] = source
    return drafts


def rival_sources(job: Job) -> dict[str, DraftSource]:
    config = job.config
    how = job.target, job.target, config.placement, config.thinking
    names = [str(chosen_draft(name, *how)) for name in job.rivals]
    layers = job.config.placement.draft_gpu_layers
    return {name: DraftSource.of(name, job.target, layers) for name in names}


def eval_inputs(job: Job, state: RunState) -> str:
    """A finished run is measured again if this changes."""
    drafts = [
        (name, model_fingerprint(origin) if isinstance(origin := source.origin, Path) else origin)
        for name, source in _drafts(job, state).items()
    ]
    encode = Encoder(Template(job.tokenizer(), job.eval_config.thinking), job.eval_config.context)
    prompts = [(encode(prompt), prompt.category) for prompt in job.prompts]
    how = asdict(job.eval_config), job.config.placement.conditions()
    return digest(model_fingerprint(job.target), drafts, prompts, how)


def stored_report(path: Path) -> Report:
    return Report.from_json(check_format(read_json(path), FORMAT, path), migrate_report, path)


def licences(job: Job) -> tuple[str | None, str | None]:
    return licence_of(job.config.teacher), licence_of(job.candidate.source)


def _student(job: Job) -> ShapeSummary:
    """A head's size follows from its text too, and from the release that started it."""
    folder, family = job.config.folder / "student", job.candidate.method.family
    if not family:
        return job.candidate.shape.summary()
    return (
        Weights(folder, head=family).shape.summary()
        if is_whole(folder, family)
        else job.plan.student
    )


def _measured_on(job: Job) -> str:
    if job.prompts[0] in job.data.held_out:
        return "data"
    return "language" if job.config.language and not job.config.prompts else "other"


def publish(job: Job, state: RunState) -> Report | Unfinished:
    """Adds how the draft was made to its measurements, and writes the page and the model card."""
    config = job.config
    summary = RunSummary(
        folder=str(config.folder),
        name=config.teacher.name,
        method=job.candidate.method.name,
        teacher=config.teacher.shape.summary(),
        student=_student(job),
        seconds=state.earlier_seconds + state.stages.seconds,
        stages=state.stages,
        rounds=state.rounds,
        plan=job.plan,
        prompts=_measured_on(job),
        base_model=hub_id(config.teacher.name)
        or next(iter(base_models(config.teacher.path)), None),
    )
    if summary.warning:
        note(f"warning: {summary.warning}")
    if "eval" not in config.stages:
        return Unfinished(format=FORMAT, run=summary)
    report = stored_report(path := config.folder / "report.json")
    report.run = summary
    summary.shared = share(job, report, state.shared)
    state.shared = summary.shared or state.shared
    private = job.is_report_private
    write_json(path, report.to_json(), private=private)
    write_page(report, config.folder / "report.html", private=private)
    write_card(config.folder / "README.md", report, *licences(job), private=private)
    return report
