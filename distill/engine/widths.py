"""Keeps what was learnt of widths for a model, its draft and the card, for the next start."""

from contextlib import suppress
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from distill.decode.cost import WIDTHS
from distill.decode.proposers.shapes import Shapes
from distill.decode.proposers.steady import Learnt, Steady
from distill.llamacpp import Model
from distill.llamacpp.bindings.library import llama_cpp_version
from distill.llamacpp.contexts.context import Context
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


def widest_of(target: Context) -> int:
    """Past its snapshots, a recurrent model undoes a guess by another pass, with a new graph."""
    return target.snapshots + 1 if target.snapshots else WIDTHS[-1]


def kept_shapes(setting: str, widest: int, sequences: int) -> Shapes:
    """Copies are seldom rejected, so `widest` does not hold for them."""
    path = cache_home() / "widths" / f"{setting}-{widest}-{sequences}.json"

    def keep(usual: Learnt, copying: Learnt | None) -> None:
        both = {"usual": asdict(usual), "copying": copying and asdict(copying)}
        with suppress(OSError):
            write_json(path, both, private=True)  # The chances were learnt on the user's text.

    stored = {}
    with suppress(OSError, DistillError):
        stored = read_json(path)
    usual, copying = _learnt(stored.get("usual")), _learnt(stored.get("copying"))
    return Shapes(Steady(usual, widest), Steady(copying) if copying else None, keep)


def _learnt(stored: object) -> Learnt | None:
    with suppress(ValidationError):
        return TypeAdapter(Learnt).validate_python(stored)
    return None
