from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distill.data.prompts import built_in_prompts, read_prompts
from distill.eval.measure import Trial, measure
from distill.eval.report.page import require_replaceable, write_page
from distill.llamacpp import gpu_layers_for
from distill.methods.files import as_gguf, draft_source, require_compatible, vocabulary_of
from distill.util.errors import DistillError
from distill.util.machine import Placement


def evaluate(
    target: str | Path,
    drafts: Sequence[str | Path],
    *,
    prompts: str | Path | None = None,
    limit: int | None = None,
    max_tokens: int = 96,
    temperature: float = 0.0,
    draft_max: int | None = None,
    report: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    context: int = 4096,
    seed: int = 0,
) -> dict[str, Any]:
    """Races `drafts` (models, "lookup" or "self") against plain decoding, and returns the report.

    Without `draft_max`, the controller decides in each step what to draft. `report` is a path
    for the HTML page.
    """
    trial = Trial(max_tokens, temperature, draft_max, context, seed)
    placement = Placement(device, threads, gpu_layers, draft_gpu_layers)
    names = [str(drafts)] if isinstance(drafts, str | Path) else list(map(str, drafts))
    if not names:
        raise DistillError("there is no draft to measure. Give --draft MODEL or --draft lookup.")
    if limit is not None and limit < 1:
        raise DistillError(f"--limit is {limit}. Give 1 or more.")
    if report:
        require_replaceable(Path(report))
    for layers in (gpu_layers, draft_gpu_layers):
        gpu_layers_for(device, layers)
    chosen = read_prompts(prompts, limit) if prompts else built_in_prompts()[:limit]
    vocabulary = vocabulary_of(target)
    for name in names:
        require_compatible(target, vocabulary, name)
    files = {name: draft_source(name) for name in names}
    results = measure((str(target), as_gguf(target)), files, chosen, trial, placement)
    if report:
        write_page(results, Path(report))
    return results
