from collections.abc import Sequence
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
from distill.llamacpp import place
from distill.util.errors import DistillError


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
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    context: int = 4096,
    seed: int = 0,
    thinking: bool | None = None,
) -> dict[str, Any]:
    """Races `drafts` against plain decoding, and returns the report.

    A draft is a model, a run's folder, "auto", "mtp", "lookup" or "self". Without `draft_max`, the
    controller decides in each step what to draft. `report` is a path for the HTML page.
    """
    config = EvalConfig(max_tokens, temperature, draft_max, context, seed, thinking)
    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    names = [str(drafts)] if isinstance(drafts, str | Path) else list(map(str, drafts))
    if not names:
        raise DistillError("there is no draft to measure. Give --draft MODEL or --draft lookup.")
    if limit is not None and limit < 1:
        raise DistillError(f"--limit is {limit}. Give 1 or more.")
    if report:
        require_replaceable(Path(report))
    chosen = read_prompts(prompts, limit) if prompts else built_in_prompts()[:limit]
    vocabulary = vocabulary_of(target)
    for name in names:
        require_compatible(target, vocabulary, name)
    path = as_gguf(target)
    names = [str(chosen_draft(name, target, path, placement, thinking)) for name in names]
    files = {name: DraftSource.of(name, path, placement.draft_gpu_layers) for name in names}
    results = measure((str(target), path), files, chosen, config, placement)
    if report:
        write_page(results, Path(report), private=bool(prompts))
    return results.to_json()
