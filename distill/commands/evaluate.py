from pathlib import Path
from typing import Any

from distill.data.prompts import built_in_prompts, read_prompts
from distill.engine.compatibility import require_compatible
from distill.engine.drafts import DraftSource
from distill.eval.choosing import chosen_draft
from distill.eval.measure import EvalConfig, measure
from distill.eval.report.page import require_replaceable, write_page
from distill.export.cached import as_gguf
from distill.export.tokenizer import vocabulary_of
from distill.formats.report import Training
from distill.formats.rundir import is_run, stored_run
from distill.options import EvalOptions, command, listed
from distill.util.errors import DistillError
from distill.util.privacy import is_private


@command(EvalOptions)
def evaluate(options: EvalOptions) -> dict[str, Any]:
    """Races `drafts` against plain decoding, and returns the report.

    A draft is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`, the
    controller decides in each step what to draft. `report` is a path for the HTML page.
    """
    target, limit = options.target, options.limit
    config = EvalConfig(
        options.max_tokens,
        options.temperature,
        options.draft_max,
        options.context,
        options.seed,
        options.thinking,
    )
    placement = options.place()
    if not (names := listed(options.drafts)):
        raise DistillError("there is no draft to measure. Give --draft MODEL or --draft lookup.")
    if limit is not None and limit < 1:
        raise DistillError(f"--limit is {limit}. Give 1 or more.")
    if options.report:
        require_replaceable(Path(options.report))
    chosen = read_prompts(options.prompts, limit) if options.prompts else built_in_prompts()[:limit]
    vocabulary = vocabulary_of(target)
    for name in names:
        require_compatible(target, vocabulary, name)
    path = as_gguf(target)
    names = [str(chosen_draft(name, target, path, placement, options.thinking)) for name in names]
    files = {name: DraftSource.of(name, path, placement.draft_gpu_layers) for name in names}
    results = measure((str(target), path), files, chosen, config, placement)
    runs = {name: Path(name).expanduser() for name in names if is_run(name)}
    for draft in results.drafts:
        if draft.name in runs and (training := _training_of(runs[draft.name])):
            draft.training = training
    if options.report:
        private = bool(options.prompts) or any(map(is_private, runs.values()))
        write_page(results, Path(options.report), private=private)
    return results.to_json()


def _training_of(run: Path) -> Training | None:
    """A run that is being taken further has a draft, but no result for it."""
    state = stored_run(run)
    if not (state and state.stages.generate and state.stages.train):
        return None
    tokens = state.stages.generate.tokens
    return Training(settings=state.settings, teacher_tokens=tokens, result=state.stages.train)
