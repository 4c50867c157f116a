"""A draft that can't serve its target is refused here, before either is loaded."""

import shlex
from pathlib import Path

from distill.engine.drafts import is_fileless
from distill.export.tokenizer import vocabulary_of
from distill.formats.rundir import run_draft
from distill.llamacpp.vocabulary.matching import Vocabulary, is_foreign, mismatches
from distill.methods import head_of, require_readable
from distill.models.locating import locate
from distill.models.weights import takes_targets_tokenizer
from distill.util.errors import DistillError, WrongTarget


def refusal(target: str | Path, draft: str | Path, problems: list[str], head: bool) -> DistillError:
    if head:
        return WrongTarget(target, draft, problems)
    repair = ["distill", "export", str(draft), "--match", str(target), "--out", "fixed.gguf"]
    cause = f"{draft} can't draft for {target}: {'; '.join(problems)}."
    return DistillError(f"{cause}\nFix it with: {shlex.join(repair)}")


def vocabulary_problems(target: Vocabulary, draft: Vocabulary, head: bool) -> list[str]:
    """llama.cpp compares only a plain draft's. A head's ids need only mean what the target's do."""
    if head and not (is_foreign(target, draft) and is_foreign(draft, target)):
        return []
    return mismatches(target, draft)


def require_compatible(target: str | Path, vocabulary: Vocabulary, draft: str | Path) -> None:
    """A foreign draft is translated. A near miss is refused, since its repair loses nothing."""
    if is_fileless(draft):
        return
    draft = run_draft(draft)
    require_readable(draft, locate(target, weights=False))
    if takes_targets_tokenizer(path := locate(draft, weights=False)):
        return
    own = vocabulary_of(draft)
    head = bool(head_of(path))
    problems = vocabulary_problems(vocabulary, own, head)
    if problems and (head or not is_foreign(vocabulary, own)):
        raise refusal(target, draft, problems, head)
