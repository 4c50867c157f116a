"""Users' models in the form that a job needs: a GGUF, a vocabulary, a student's folder."""

import re
import shlex
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from distill.export.convert import FORMAT, convert, vocabulary_keys
from distill.export.hf_tokenizer import write_tokenizer
from distill.export.tokenizer import load_vocabulary
from distill.export.transplant import Transplant
from distill.families.family import Family
from distill.families.shape import Shape
from distill.formats.gguf_writer import Pending
from distill.formats.safetensors_file import write_safetensors
from distill.llamacpp import Model
from distill.llamacpp.head import head_refusal
from distill.llamacpp.vocab import Vocabulary, is_foreign, mismatches
from distill.methods.eagle3.layout import DRAFT_IDS, EAGLE3, HeadShape
from distill.methods.loading import FILELESS, Source
from distill.methods.medusa.layout import MEDUSA
from distill.models.locating import locate
from distill.models.weights import Read, Weights, model_fingerprint, open_gguf
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, write_json
from distill.util.progress import note

TARGET_QUANT = "Q8_0"

_TOKENIZER_FILES = ("tokenizer*", "*.jinja", "special_tokens_map.json", "vocab.json", "merges.txt")


def short_name(model: str | Path) -> str:
    return Path(model).absolute().name


def as_gguf(model: str | Path) -> Path:
    """Anything but a GGUF is converted once, into the cache."""
    path = locate(model)
    if path.is_file():
        return open_gguf(path).parts[0]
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
    """A foreign draft is translated. A near miss is refused, since its repair loses nothing."""
    if draft in FILELESS:
        return
    own = vocabulary_of(draft)
    if not (problems := mismatches(vocabulary, own)):
        return
    if reads_states(locate(draft, weights=False)):
        raise DistillError(head_refusal(target, draft, problems))
    if not is_foreign(vocabulary, own):
        raise DistillError(refusal(target, draft, problems))


def draft_source(draft: str | Path) -> Source:
    return draft if draft in FILELESS else as_gguf(draft)


def reads_states(model: Path) -> bool:
    if model.is_file():
        return open_gguf(model).architecture in (EAGLE3.name, MEDUSA.name)
    return isinstance(Weights(model).shape, HeadShape)


def licence_of(model: Weights) -> str | None:
    """As its GGUF or its own model card states it."""
    if model.gguf:
        return model.gguf.get("general.license")
    card = model.path / "README.md"
    header = card.read_text("utf-8", "replace").partition("\n---")[0] if card.is_file() else ""
    stated = re.search(r"^license:\s*(?:- )?[\"']?([\w.+-]+)", header, re.MULTILINE)
    return stated[1] if stated else None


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


def in_vocabulary(target: Model, source: Weights, shape: Shape, read: Read) -> tuple[Shape, Read]:
    """A model with the vocabulary of `source`, given the target's instead."""
    tables = Transplant(target, tokenizer_of(source.path))

    def matched(name: str) -> np.ndarray:
        if name == "head.weight":
            return tables.head(read("embed.weight" if shape.tied else name))
        return tables.embedding(read(name)) if name == "embed.weight" else read(name)

    return replace(shape, vocab=target.vocab_size, tied=shape.tied and not tables.builds), matched
