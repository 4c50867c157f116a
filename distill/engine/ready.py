"""Finds the drafts that a target can have without any training."""

import re
from pathlib import Path

from distill.engine.compatibility import vocabulary_problems
from distill.export.tokenizer import vocabulary_of
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.contexts.states import outline_of
from distill.llamacpp.vocabulary.matching import same_language
from distill.methods import head_of
from distill.methods.mtp import Mtp
from distill.methods.mtp.drafter import own_head
from distill.models import hub, small
from distill.models.locating import locate
from distill.models.weights import Weights, open_gguf, open_model
from distill.util.errors import DistillError
from distill.util.progress import note, note_once

_HEAD_NAME = re.compile("mtp|eagle|dflash|dspark|assistant", re.IGNORECASE)


def published_heads(name: str | Path, target: Path) -> list[str]:
    """Lists the target's own head, and those that fit it in its folder or its hub repository."""
    file = open_gguf(target)
    beside = sorted(path for path in target.parent.glob("*.gguf") if _HEAD_NAME.search(path.name))
    found = [Mtp.name] if own_head(file) else []
    seen = {target.resolve()}
    if sidecars := hub.sidecars(name):
        note(f"These drafts are published with {name}, and are fetched: {', '.join(sidecars)}")
    for candidate in [*sidecars, *map(str, beside)]:
        try:
            path = locate(candidate)
            if path.resolve() not in seen and _fits(candidate, open_gguf(path), file):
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
        f"{name} has no multi-token head that llama.cpp can run, in its file or beside it. "
        "Give the head's own GGUF as --draft, or use --draft auto."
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
