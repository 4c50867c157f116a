import time
from dataclasses import replace
from functools import partial
from typing import Any

from distill.data.corpus import passages
from distill.data.prompts import built_in_prompts, read_prompts
from distill.data.split import Data
from distill.eval.measure import EvalConfig
from distill.export.cached import as_gguf
from distill.export.tokenizer import tokenizer_of
from distill.formats.plan import Plan
from distill.formats.rundir import RunDir, stored_run
from distill.generate.given import corpus_samples
from distill.llamacpp import Placement
from distill.models.lineage import hub_heads
from distill.options import RunOptions, command, listed
from distill.pipeline.job import Job, decide
from distill.pipeline.privacy import kept_private
from distill.pipeline.sources import Sources
from distill.pipeline.upgrading import upgrade
from distill.planner.config import RunConfig, run_config, run_folder, with_published_heads
from distill.planner.own_text import to_measure_on
from distill.train.trackers import known_trackers
from distill.util.errors import DistillError, require_extra
from distill.util.machine import under_torchrun
from distill.util.progress import note
from distill.util.units import show_budget, show_count

_MOST_ACCUMULATED = 4096


@command(RunOptions)
def run(options: RunOptions) -> dict[str, Any]:
    """Makes a draft for `teacher` in the folder `out`, measures it, and returns the report.

    The run is sized by `budget` (wall-clock) or by `tokens` of text. With neither it takes 30
    minutes, or else proposes a longer budget, which `confirm` must accept. If the plan expects no
    gain, `confirm` is asked whether to go on.

    The same call resumes an interrupted run, and a larger `budget` or `tokens` carries a finished
    one further. Stopped early by `until`, the report holds only `run`. With `teacher_url`, an
    OpenAI-compatible server of the teacher writes the text; `teacher_model` picks among its models.

    `student` may be a head, which is then tuned. With `data` or a `language`, every choice is made
    on that text. A draft that learnt from your own text goes into `share/` only with `share`.

    `config` is a TOML file with any of these options, and keywords win over it. `train` is a
    dictionary of what its `[train]` table takes.

    Under torchrun the workers share generating and training. All but the first return `{}`.
    """
    placement = options.place()
    if not under_torchrun():
        return _lead(options, placement)
    require_extra("train", "making a draft")
    from distill.compute import distributed

    return distributed.lead_or_follow(partial(_lead, options, placement), placement) or {}


def _lead(options: RunOptions, placement: Placement) -> dict[str, Any]:
    prepared = None
    while not prepared:
        prepared = _prepare(options, placement)
    job, planning = prepared
    config = job.config
    state = job.new_state()  # Like a download, the first hashing is not charged to the budget.
    began = time.monotonic() - planning

    from distill.compute.device import open_device
    from distill.pipeline.pipeline import Pipeline

    open_device(placement)
    with RunDir.open(
        config.folder, state, time.monotonic() - began, partial(upgrade, job)
    ) as folder:
        job = replace(job, cache_key=folder.state.cache_key)
        note(
            f"Making a draft of {show_count(job.candidate.shape.parameters)} parameters for "
            f"{options.teacher} ({show_count(config.teacher.shape.parameters)}) in {config.folder}"
        )
        note(f"Plan: {' '.join(job.plan.why)}")
        if held_out := job.data.held_out:
            note(f"{len(held_out)} rows of --data are held out of training, to measure on.")
        with kept_private(job):
            return Pipeline(job, folder).run().to_json()


def _prepare(options: RunOptions, placement: Placement) -> tuple[Job, float] | None:
    """Plans, checks and fetches. It gives the job, and the seconds that planning took.

    It gives None if the weights show another shape than their config, which needs a new plan.
    """
    accumulate, context = options.accumulate, options.context
    if accumulate is not None and not 1 <= accumulate <= _MOST_ACCUMULATED:
        raise DistillError(f"--accumulate is {accumulate}. Give 1 to {_MOST_ACCUMULATED} batches.")
    trackers = known_trackers(listed(options.log_with))
    given = read_prompts(options.prompts) if options.prompts else None
    stored = stored_run(run_folder(options))
    eval_config = EvalConfig(context=context, seed=options.seed, thinking=options.thinking)
    spare = stored.held_out_rows if stored else 0 if given else None
    sources = Sources(tuple(listed(options.data)), options.prompts, options.text, options.student)
    rows = Data(sources.data, given or built_in_prompts(), spare, chooses=True)
    if stored and spare and stored.fingerprints.data != rows.fingerprint:
        # If the run may go on, other rows would be held out now, which it may have trained on.
        rows = Data(sources.data, given or built_in_prompts(), 0)
    config = run_config(options, placement, rows, given)
    began = time.monotonic()
    config, candidate, plan = decide(config, stored)
    is_quick = not plan.proposed_budget  # Nothing large is fetched before the user is asked.
    if is_quick and config.converts and not (stored or config.runnable) and _needs_target(config):
        # The run fits, so the teacher is worth fetching, and drafts can be tried on its text.
        require_extra("train", "making a draft")
        planning = time.monotonic() - began
        if config.teacher.fetch():
            return None
        began = time.monotonic() - planning
        as_gguf(config.teacher.name)
        config, candidate, plan = decide(with_published_heads(config, options), stored)
    prompts = given or rows.held_out or to_measure_on(config) or built_in_prompts()
    planning = time.monotonic() - began
    if not stored:
        _ask(plan, options)
    longest = min(eval_config.max_tokens, context // 3, config.teacher.shape.context // 3)
    job = Job(
        config=config,
        candidate=candidate,
        plan=plan,
        sources=sources,
        data=rows,
        prompts=prompts,
        rivals=listed(options.against),
        eval_config=replace(eval_config, max_tokens=longest),
        accumulate=accumulate,
        trackers=trackers,
        shares=options.share,
    )
    require_extra("train", "making a draft")
    if not stored:
        _try_sources(job)
    job = job.with_vocabularies_checked()
    return None if job.fetch_weights() else (job, planning)


def _needs_target(config: RunConfig) -> bool:
    teacher = config.teacher
    return bool(config.audition or config.language or hub_heads(teacher.name, teacher.path))


def _ask(plan: Plan, options: RunOptions) -> None:
    """Nobody is kept waiting for hours who has not agreed to that."""
    if plan.proposed_budget:
        if options.show_plan:
            options.show_plan(plan.to_json())
        length = show_budget(plan.proposed_budget)
        if not (options.confirm and options.confirm(f"Run it for {length}?")):
            raise DistillError(
                "30 minutes are too few for this teacher, and the run was not started. "
                f"Give --budget {length}, or another --budget or --tokens."
            )
    elif not plan.gains:
        note(f"The plan expects no gain from a run. {' '.join(plan.why)}")
        if options.confirm and not options.confirm("Run it anyway?"):
            raise DistillError("the run was not started. Try distill serve with --draft auto.")


def _try_sources(job: Job) -> None:
    """A server or a corpus that is of no use is refused before any download."""
    config = job.config
    first = [next(passages(job.sources.text))] if job.sources.text else []
    if server := config.server:
        from distill.generate.endpoint import Endpoint

        endpoint = Endpoint(server, tokenizer := tokenizer_of(config.target or config.teacher.name))
        for passage in first:
            list(map(endpoint.scored, corpus_samples(passage, tokenizer)))
