"""Each way to make a draft has a folder here, and a line in `METHODS`."""

from pathlib import Path
from typing import NoReturn

from distill.families.family import Family
from distill.families.shape import DRAFT_IDS, HeadShape
from distill.formats.gguf_file import GGUFFile
from distill.formats.rundir import run_student
from distill.llamacpp.contexts.states import unreadable_layers
from distill.methods.align import Align
from distill.methods.dflash import DFlash, DSpark
from distill.methods.eagle3 import Eagle3
from distill.methods.head import HeadKind
from distill.methods.medusa import Medusa
from distill.methods.method import Method
from distill.methods.mtp import Mtp
from distill.methods.prune import Prune
from distill.methods.tune import Tune
from distill.models.locating import locate
from distill.models.weights import NO_TUNING, Weights, head_config, open_gguf, outline
from distill.util.errors import DistillError, Unsupported, WrongTarget

# Stored runs hold these names, and stored choices hash their order. Add a new one at the end.
METHODS: dict[str, Method] = {
    Eagle3.name: Eagle3(),
    Medusa.name: Medusa(),
    Align.name: Align(),
    Prune.name: Prune(),
    DSpark.name: DSpark(),
    Tune.name: Tune(),
}
# We run these kinds of head, and make no new ones.
PUBLISHED: dict[str, HeadKind] = {Mtp.name: Mtp(), DFlash.name: DFlash()}


def heads() -> dict[str, HeadKind]:
    made = {name: method for name, method in METHODS.items() if isinstance(method, HeadKind)}
    return PUBLISHED | made


def head_of(model: Path | GGUFFile) -> HeadKind | None:
    """Finds the kind of a head's GGUF or folder. A whole language model has none."""
    if isinstance(model, Path) and model.is_dir():
        if not (config := head_config(model)):
            return None
        found = next((head for head in heads().values() if head.recognises(config)), None)
        return found or _refuse(model, config.get("model_type"))
    file = open_gguf(model) if isinstance(model, Path) else model
    found = next((head for head in heads().values() if head.holds(file)), None)
    return (
        found
        if found or DRAFT_IDS not in file.tensors
        else _refuse(file.parts[0], file.architecture)
    )


def head_family(model: Path, target: Path | None) -> Family | None:
    """Says how a head is laid out. Others' folders leave some of that to their `target`."""
    if (head := head_of(model)) and model.is_dir():
        return head.family_of(model, outline(target) if target else None)
    return head.family if isinstance(head, Method) else None


def require_readable(draft: str | Path, target: Path | None) -> None:
    """Refuses what the config of a draft's folder rules out. It fetches no weights."""
    if (path := locate(draft, weights=False)).is_dir():
        Weights(path, str(draft), head_family(path, target))


def fetched_head(draft: str | Path, target: Path | None) -> Family | None:
    """Gives the family of a head. Its layout follows from its weights, so those are fetched."""
    if not head_of(locate(draft, weights=False)):
        return None
    require_readable(draft, target)
    return head_family(locate(draft), target)


def open_head(name: str | Path, target: Path) -> tuple[HeadKind, Weights] | None:
    """Fetches a head to tune, and checks that it fits. A whole language model gives None."""
    if not (kind := head_of(locate(model := run_student(name), weights=False))):
        return None
    if not kind.tunable:
        raise Unsupported(f"{name} is {kind.title}, which we can't train further. {NO_TUNING}")
    wanted = outline(target)
    for weights in (False, True):  # Its config may spare the download.
        path = locate(model, weights=weights)
        head = Weights(path, str(name), kind.family_of(path, wanted))
        shape = head.shape
        assert isinstance(shape, HeadShape)
        width = shape.hidden if shape.borrowed and weights else shape.target_hidden
        if problems := unreadable_layers(shape.target_layers, width, wanted, kind.past_the_last[1]):
            raise WrongTarget(target, name, problems)
    head.require_known_tensors()
    head.verify()
    return kind, head


def _refuse(path: Path, kind: object) -> NoReturn:
    raise DistillError(
        f"{path} is a head of an unknown kind, {kind!r}. Use one of: {', '.join(heads())}."
    )
