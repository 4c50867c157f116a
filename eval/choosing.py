"""Works out which draft `auto` and `mtp` stand for."""

from pathlib import Path

from distill.decode.cost import fastest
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
    drafts = list(
        dict.fromkeys(
            [*published_heads(name, target, locate(name, weights=False)), *(m.name for m in models)]
        )
    )

    def choose() -> int:
        heard = audition(target, drafts, placement, thinking)
        results = heard.results
        for draft, result in results.items():
            note(
                f"{draft} agrees on {result.agreement:.2f}, and should give {result.speedup:.2f}x."
            )
        gaining = [name for name, own in results.items() if own.speedup > MARGIN * heard.lookup]
        if not gaining:
            return 0
        return 1 + drafts.index(gaining[fastest([results[name] for name in gaining])])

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
