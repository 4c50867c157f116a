"""Keeps what was learnt of widths for a model, its draft and the card, for the next start."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from distill.decode.cost import WIDTHS
from distill.decode.proposers.shapes import Shapes
from distill.decode.proposers.steady import Learnt, Steady
from distill.llamacpp import Model
from distill.llamacpp.bindings.library import llama_cpp_version
from distill.llamacpp.devices.gpus import gpus
from distill.methods.head import Draft
from distill.util.errors import DistillError
from distill.util.files import cache_home, digest, read_json, write_json

_COUNT = len(WIDTHS)


class _Stored(BaseModel):
    best: int = Field(ge=1, le=_COUNT)
    seconds: list[Annotated[float, Field(ge=0)]] = Field(min_length=_COUNT, max_length=_COUNT)
    goes_on: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        min_length=_COUNT - 1, max_length=_COUNT - 1
    )


def setting_of(target: Model, draft: Draft | None) -> str:
    """Speed goes by a model's shape, so no file is read through for this."""
    files = [model.file for model in (target, draft) if model]
    shapes = [(file.architecture, file.depth, file.step_bytes) for file in files]
    cards = [gpu.name for gpu in gpus()]
    draft_layers = draft.gpu_layers if isinstance(draft, Model) else None
    return digest(shapes, asdict(target.offload), draft_layers, cards, llama_cpp_version())


def kept_shapes(setting: str, sequences: int) -> Shapes:
    path = cache_home() / "widths" / f"{setting}-{sequences}.json"

    def keep(usual: Learnt, copying: Learnt | None) -> None:
        both = {"usual": asdict(usual), "copying": copying and asdict(copying)}
        with suppress(OSError):
            write_json(path, both, private=True)  # The chances were learnt on the user's text.

    return Shapes(_read(path, "usual"), _read(path, "copying"), keep)


def _read(path: Path, name: str) -> Steady | None:
    with suppress(OSError, DistillError, ValidationError):
        return Steady(Learnt(**dict(_Stored.model_validate(read_json(path).get(name)))))
    return None
