"""Each way to make a draft has a folder here, and a line in `METHODS`."""

from pathlib import Path
from typing import NoReturn

from distill.families.family import Family
from distill.families.shape import DRAFT_IDS
from distill.formats.gguf_file import GGUFFile
from distill.methods.align import Align
from distill.methods.eagle3 import Eagle3
from distill.methods.head import HeadMethod
from distill.methods.medusa import Medusa
from distill.methods.method import Method
from distill.methods.prune import Prune
from distill.models.weights import head_config, open_gguf
from distill.util.errors import DistillError

# Stored runs hold these names, and stored choices hash their order. Add a new one at the end.
METHODS: dict[str, Method] = {
    Eagle3.name: Eagle3(),
    Medusa.name: Medusa(),
    Align.name: Align(),
    Prune.name: Prune(),
}


def heads() -> dict[str, HeadMethod]:
    return {name: method for name, method in METHODS.items() if isinstance(method, HeadMethod)}


def head_of(model: Path | GGUFFile) -> HeadMethod | None:
    """Finds the method that made a head's GGUF or folder. A whole language model has none."""
    if isinstance(model, Path) and model.is_dir():
        if not (config := head_config(model)):
            return None
        found = next((head for head in heads().values() if head.recognises(config)), None)
        return found or _refuse(model, config.get("model_type"))
    file = open_gguf(model) if isinstance(model, Path) else model
    found = heads().get(file.architecture)
    return (
        found
        if found or DRAFT_IDS not in file.tensors
        else _refuse(file.parts[0], file.architecture)
    )


def head_family(model: Path) -> Family | None:
    return head.family if (head := head_of(model)) else None


def _refuse(path: Path, kind: object) -> NoReturn:
    raise DistillError(
        f"{path} is a head of an unknown kind, {kind!r}. Use one of: {', '.join(heads())}."
    )
