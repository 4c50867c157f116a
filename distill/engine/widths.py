"""Keeps what was learnt of widths for a model, its draft and the card, for the next start."""

from contextlib import suppress
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from distill.decode.proposers.shapes import Shapes
from distill.decode.proposers.steady import Learnt, Steady
from distill.llamacpp import Model
from distill.llamacpp.bindings.library import llama_cpp_version
from distill.llamacpp.devices.gpus import gpus
from distill.methods.head import Draft
from distill.util.errors import DistillError
from distill.util.files import cache_home, digest, read_json, write_json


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

    stored = {}
    with suppress(OSError, DistillError):
        stored = read_json(path)
    return Shapes(_steady(stored.get("usual")), _steady(stored.get("copying")), keep)


def _steady(stored: object) -> Steady | None:
    with suppress(ValidationError):
        return Steady(TypeAdapter(Learnt).validate_python(stored))
    return None
