"""The last stage measures the draft beside its rivals. Every run then ends by reporting."""

from pathlib import Path

from distill.eval.choosing import chosen_draft
from distill.eval.measure import measure
from distill.eval.report.card import write_card
from distill.eval.report.page import write_page
from distill.formats.migrations import migrate_report
from distill.formats.report import FORMAT, Report, RunSummary, Unfinished
from distill.formats.run import Evaluated, RunState
from distill.formats.rundir import DRAFT, FASTEST, run_draft
from distill.methods.drafting import Source, draft_source, is_fileless
from distill.models.fingerprint import model_fingerprint
from distill.models.weights import licence_of
from distill.pipeline.job import Job
from distill.util.files import check_format, digest, read_json, write_json


def evaluate(job: Job, state: RunState, seconds: float | None) -> Evaluated:
    config = job.config
    own = [DRAFT, FASTEST] if state.stages.export and state.stages.export.fastest else [DRAFT]
    drafts: dict[str, Source] = {name: config.folder / name for name in own}
    for name, source in rival_sources(job).items():
        drafts[f"./{name}" if name in own else name] = source
    target = job.target.name, job.target
    report = measure(target, drafts, job.prompts, job.eval_config, config.placement, seconds)
    write_json(config.folder / "report.json", report.to_json())
    return Evaluated(inputs=eval_inputs(job))


def rival_sources(job: Job) -> dict[str, Source]:
    config = job.config
    how = job.target, job.target, config.placement, config.thinking
    names = [str(chosen_draft(name, *how)) for name in job.rivals]
    return {name: draft_source(name, job.target) for name in names}


def eval_inputs(job: Job) -> str:
    """A finished run is measured again if this changes, so no release may word it otherwise."""
    files = (run_draft(name, fastest=True) for name in job.rivals if not is_fileless(name))
    paths = (Path(file).expanduser() for file in files)
    fingerprints = [model_fingerprint(path) for path in paths if path.exists()]
    prompts = ", ".join(
        f"Prompt(messages={p.messages!r}, category={p.category!r})" for p in job.prompts
    )
    how = job.eval_config
    settings = (
        f"Trial(max_tokens={how.max_tokens}, temperature={how.temperature}, "
        f"draft_max={how.draft_max}, context={how.context}, seed={how.seed})"
    )
    return digest(job.rivals, f"[{prompts}]", settings, job.config.placement.key, *fingerprints)


def publish(job: Job, state: RunState) -> Report | Unfinished:
    """Adds how the draft was made to its measurements, and writes the page and the model card."""
    config = job.config
    summary = RunSummary(
        folder=str(config.folder),
        name=config.teacher.name,
        method=job.candidate.method.name,
        teacher=config.teacher.shape.summary(),
        student=job.candidate.shape.summary(),
        seconds=state.earlier_seconds + state.stages.seconds,
        stages=state.stages,
        rounds=state.rounds,
        plan=job.plan,
        prompts="data" if job.prompts[0] in job.data.held_out else "other",
    )
    if "eval" not in config.stages:
        return Unfinished(format=FORMAT, run=summary)
    path = config.folder / "report.json"
    report = Report.from_json(check_format(read_json(path), FORMAT, path), migrate_report, path)
    report.run = summary
    write_json(path, report.to_json())
    write_page(report, config.folder / "report.html")
    licences = licence_of(config.teacher), licence_of(job.candidate.source)
    write_card(config.folder / "README.md", report, *licences)
    return report
