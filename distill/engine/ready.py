"""Finds the drafts that a target can have without any training."""

import re
from pathlib import Path

from distill.engine.compatibility import vocabulary_problems
from distill.export.tokenizer import vocabulary_of
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.contexts.states import outline_of
from distill.llamacpp.vocabulary.matching import same_language
from distill.methods import head_of, open_head
from distill.methods.mtp import Mtp
from distill.methods.mtp.drafter import own_head
from distill.models import hub, small
from distill.models.lineage import hub_heads
from distill.models.locating import locate
from distill.models.weights import Weights, open_gguf, open_model
from distill.util.errors import DistillError
from distill.util.progress import note, note_once

_HEAD_NAME = re.compile("mtp|eagle|dflash|dspark|medusa|assistant", re.IGNORECASE)


def published_heads(name: str | Path, target: Path, origin: Path | None = None) -> list[str]:
    """Lists the heads that fit a target: its own, those beside it, and those on the hub.

    The hub's may be for a model that it was made from. `target` may be a conversion of `origin`.
    """
    file = open_gguf(target)
    beside = sorted(path for path in target.parent.glob("*.gguf") if _HEAD_NAME.search(path.name))
    found = [Mtp.name] if own_head(file) else []
    seen = {target.resolve()}
    published = [*hub.sidecars(name), *hub_heads(name, origin or target)]
    if published := list(dict.fromkeys(published)):
        note(f"These drafts are published for {name}, and are fetched: {', '.join(published)}")
    for candidate in [*published, *map(str, beside)]:
        try:
            if (path := locate(candidate, weights=False)).is_dir():
                found += [candidate] if open_head(candidate, target) else []
            elif path.resolve() not in seen and _fits(candidate, open_gguf(path), file):
                found.append(candidate)
            seen.add(path.resolve())
        except DistillError as error:
            note(f"{candidate} is left out: {error}")
    return found


def _fits(name: str, head: GGUFFile, target: GGUFFile) -> bool:
    if not (kind := head_of(head)):
        return False
    problems = kind.mismatches(head, outline_of(target)) or vocabulary_problems(
        vocabulary_of(target.parts[0]), vocabulary_of(head.parts[0]), head=True
    )
    if problems:
        note_once(f"{name} is left out: {problems[0]}.")
    return not problems


def multi_token_head(name: str | Path, target: Path) -> str:
    """Says what `--draft mtp` stands for: the target's own head, or a file that holds it."""
    if own_head(open_gguf(target)):
        return Mtp.name
    for found in published_heads(name, target):
        if isinstance(head_of(locate(found)), Mtp):
            note(f"The multi-token head is {found}")
            return found
    raise DistillError(
        f"{name} has no multi-token head that llama.cpp can run, in its file, beside it or on the "
        "hub. Give the head's own GGUF as --draft, or use --draft auto. A fine-tune can take its "
        "base's: distill export BASE.gguf --head-only --out mtp-NAME.gguf"
    )


def sibling_for(teacher: Weights) -> Weights | None:
    if not (name := small.sibling_of(teacher)):
        return None
    try:
        sibling = open_model(name)
        if sibling.shape.parameters >= teacher.shape.parameters:
            return None
        only_config = teacher.path.is_dir() and not (teacher.path / "tokenizer.json").exists()
        if only_config or same_language(
            *(vocabulary_of(w.name).tokens for w in (teacher, sibling))
        ):
            return sibling
        reason = "it has another vocabulary"
    except DistillError as error:
        reason = str(error)
    note(f"The off-the-shelf {name} is left out: {reason}")
    return None
