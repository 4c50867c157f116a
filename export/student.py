"""These functions write a student as a transformers folder, in the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type

from distill.export.hf_tokenizer import write_tokenizer
from distill.export.saved_tokenizer import listed_end_tokens
from distill.export.tokenizer import tokenizer_of
from distill.export.transplant import Transplant
from distill.families.family import Config, Family
from distill.families.shape import DRAFT_IDS, Shape
from distill.formats.gguf_writer import LazyTensor
from distill.formats.safetensors_file import write_safetensors
from distill.llamacpp import Model
from distill.models.checkpoint import GENERATION, copy_files, tokenizer_files
from distill.models.licence import read_licence
from distill.models.weights import Read, Weights
from distill.util.files import atomic, write_json

# An earlier student's must not stay in a folder that is written again.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", GENERATION),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
)


def write_student(
    folder: Path,
    family: Family,
    shape: Shape,
    read: Read,
    target: Model,
    tokenizer_source: Path,
    draft_ids: np.ndarray | None = None,
    sources: Sequence[Path] = (),
) -> None:
    """It keeps the licences of the models that it derives from: `sources`, or the tokenizer's."""
    tensors = student_tensors(family, shape, read, Type.F32)
    if draft_ids is not None:
        offsets = draft_ids - np.arange(len(draft_ids))
        tensors[DRAFT_IDS] = LazyTensor(offsets.shape, Type.I64, lambda: offsets)
    config = student_config(family, shape, target)
    write_folder(folder, tensors, config, target, tokenizer_source, sources)


def student_tensors(family: Family, shape: Shape, read: Read, kind: Type) -> dict[str, LazyTensor]:
    dims = shape.tensors()
    return {
        stored.name: LazyTensor.of_floats(stored.dims(dims), kind, partial(stored.pack, read))
        for stored in family.hf_tensors(shape)
    }


def student_config(family: Family, shape: Shape, target: Model) -> Config:
    ids = {"bos_token_id": target.bos, "eos_token_id": target.eos}
    known = {name: token for name, token in ids.items() if token >= 0}
    return family.write_config(shape) | known | {"dtype": "float32"}


def write_folder(
    folder: Path,
    tensors: dict[str, LazyTensor],
    config: Config,
    target: Model,
    tokenizer_source: Path,
    sources: Sequence[Path] = (),
) -> None:
    """Writes a transformers folder. A folder's tokenizer is copied, and a GGUF's is rebuilt."""
    licence = read_licence(*(sources or [tokenizer_source]))
    with atomic(folder, TOKENIZER_FILES) as scratch:
        scratch.mkdir()
        write_safetensors(scratch / "model.safetensors", tensors)
        write_json(scratch / "config.json", config | licence.stated())
        licence.write_files(scratch)
        if tokenizer_source.is_file():
            write_tokenizer(target, scratch)
            ends = sorted(target.end_tokens)
        else:
            copy_files(tokenizer_files(tokenizer_source), scratch)
            ends = listed_end_tokens(tokenizer_source)
        if ends and not (scratch / GENERATION).exists():
            ids = {"bos_token_id": config.get("bos_token_id"), "eos_token_id": ends}
            write_json(scratch / GENERATION, ids)


def in_vocabulary(target: Model, source: Weights, shape: Shape, read: Read) -> tuple[Shape, Read]:
    """Gives a model that has the vocabulary of `source` the target's instead."""
    tables = Transplant(target, tokenizer_of(source.path))

    def matched(name: str) -> np.ndarray:
        if name == "head.weight":
            return tables.head(read("embed.weight" if shape.tied else name))
        return tables.embedding(read(name)) if name == "embed.weight" else read(name)

    return replace(shape, vocab=target.vocab_size, tied=shape.tied and not tables.builds), matched
