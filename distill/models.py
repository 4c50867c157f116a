"""Users' models in the form that a job needs: a GGUF, a vocabulary, a student's folder."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from distill.errors import DistillError
from distill.export.convert import FORMAT, convert, vocabulary_keys
from distill.export.hf_tokenizer import write_tokenizer
from distill.export.tokenizer import load_vocabulary
from distill.families.eagle3 import DRAFT_IDS
from distill.families.family import Family
from distill.files import atomic, write_json
from distill.gguf_writer import Pending
from distill.hub import cache_home, locate
from distill.llamacpp import Model
from distill.progress import note
from distill.safetensors_file import write_safetensors
from distill.shape import Shape
from distill.vocab import Vocabulary, mismatches, take_rows
from distill.weights import Read, Weights, model_fingerprint, open_gguf

TARGET_QUANT = "Q8_0"

_TOKENIZER_FILES = ("tokenizer*", "*.jinja", "special_tokens_map.json", "vocab.json", "merges.txt")


def short_name(model: str | Path) -> str:
    return Path(model).absolute().name


def as_gguf(model: str | Path) -> Path:
    """Anything but a GGUF is converted once, into the cache."""
    path = locate(model)
    if path.is_file():
        open_gguf(path)
        return path
    name = short_name(model)
    converted = (
        cache_home() / f"gguf-{FORMAT}" / model_fingerprint(path) / f"{name}-{TARGET_QUANT}.gguf"
    )
    if not converted.exists():
        Weights(path, str(model)).verify()
        note(f"Converting {model} to {TARGET_QUANT}, once, into {converted}")
        convert(path, converted, TARGET_QUANT, name=name)
    return converted


def tokenizer_of(model: str | Path) -> Model:
    """Fetches and converts no weights."""
    return load_vocabulary(vocabulary_keys(locate(model, weights=False)), str(model))


def vocabulary_of(model: str | Path) -> Vocabulary:
    return tokenizer_of(model).vocabulary


def refusal(target: str | Path, draft: str | Path, problems: list[str]) -> str:
    repair = ["distill", "export", str(draft), "--match", str(target), "--out", "fixed.gguf"]
    cause = f"{draft} can't draft for {target}: {'; '.join(problems)}."
    return f"{cause}\nFix it with: {shlex.join(repair)}"


def require_compatible(target: str | Path, vocabulary: Vocabulary, draft: str | Path) -> None:
    if problems := mismatches(vocabulary, vocabulary_of(draft)):
        raise DistillError(refusal(target, draft, problems))


def write_student(
    folder: Path,
    family: Family,
    shape: Shape,
    read: Read,
    target: Model,
    tokenizer_source: Path,
    draft_ids: np.ndarray | None = None,
) -> None:
    """An ordinary transformers folder. A folder's tokenizer is copied, a GGUF's is rebuilt."""
    ids = {
        f"{name}_token_id": i for name, i in (("bos", target.bos), ("eos", target.eos)) if i >= 0
    }
    dims = shape.tensors()
    tensors = {
        stored.name: Pending.of_floats(stored.dims(dims), Type.F32, partial(stored.pack, read))
        for stored in family.hf_tensors(shape)
    }
    if draft_ids is not None:
        offsets = draft_ids - np.arange(len(draft_ids))
        tensors[DRAFT_IDS] = Pending(offsets.shape, Type.I64, lambda: offsets)
    with atomic(folder) as scratch:
        scratch.mkdir()
        write_safetensors(scratch / "model.safetensors", tensors)
        write_json(scratch / "config.json", family.write_config(shape) | ids | {"dtype": "float32"})
        if tokenizer_source.is_file():
            write_tokenizer(target, scratch)
        for file in (f for pattern in _TOKENIZER_FILES for f in tokenizer_source.glob(pattern)):
            shutil.copyfile(file, scratch / file.name)


def reading_as(rows: np.ndarray, read: Read) -> Read:
    """`read`, with the token tables rearranged as `source_rows` says."""

    def matched(name: str) -> np.ndarray:
        return (
            take_rows(read(name), rows) if name in ("embed.weight", "head.weight") else read(name)
        )

    return matched
