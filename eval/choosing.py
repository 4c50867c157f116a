"""Works out which draft `auto` and `mtp` stand for."""

from pathlib import Path

from distill.engine.drafts import AUTO, LOOKUP, MTP, is_fileless
from distill.engine.ready import multi_token_head, published_heads, sibling_for
from distill.eval.audition import audition, audition_prompts
from distill.formats.plan import MARGIN
from distill.llamacpp import Placement
from distill.methods.align.donor.finding import donors_for
from distill.models.fingerprint import model_fingerprint
from distill.models.locating import locate
from distill.models.weights import open_teacher
from distill.util.errors import DistillError
from distill.util.progress import note
from distill.util.timed_choices import remembered


def chosen_draft(
    draft: str | Path, name: str | Path, target: Path, placement: Placement, thinking: bool | None
) -> str | Path:
    """`target` is the GGUF of the model that the user called `name`. Other drafts pass through."""
    if is_fileless(draft) and draft == MTP:
        return multi_token_head(name, target)
    if is_fileless(draft) and draft == AUTO:
        return _fastest(name, target, placement, thinking)
    return draft


def _fastest(name: str | Path, target: Path, placement: Placement, thinking: bool | None) -> str:
    weights = open_teacher(target)
    models = [*filter(None, [sibling_for(weights)]), *donors_for(weights)]
    drafts = list(dict.fromkeys([*published_heads(name, target), *(m.name for m in models)]))

    def choose() -> int:
        results, alone = audition(target, drafts, placement, thinking)
        for draft, result in results.items():
            note(
                f"{draft} agrees on {result.agreement:.2f}, and should give {result.speedup:.2f}x."
            )
        speedups = [results[draft].speedup if draft in results else 0 for draft in drafts]
        return (ranked := [MARGIN * alone, *speedups]).index(max(ranked))

    files = [model_fingerprint(target), *map(_fingerprint, drafts)]
    question = [AUTO, files, placement.conditions(), thinking, audition_prompts()]
    options = [LOOKUP, *drafts]
    best = options[remembered(question, options, choose) if drafts else 0]
    note(f"--draft {AUTO} chose {best}" + (f", from: {', '.join(options)}" if drafts else "."))
    return best


def _fingerprint(draft: str) -> str | None:
    """One that can't be fetched now is left out, and gets its turn once it can be."""
    try:
        return None if is_fileless(draft) else model_fingerprint(locate(draft))
    except DistillError:
        return None
