"""Converts any model to a GGUF, and can quantise it and give it another model's vocabulary."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType, LlamaFileType

from distill.export.tokenizer import TOKENS, load_vocabulary, tokenizer_keys
from distill.export.transplant import Transplant
from distill.families import FAMILIES, capabilities_of
from distill.families.family import Family
from distill.families.metadata import ROPE_DIVISORS, write_metadata
from distill.families.rope import YARN_RAMP, llama3_divisors
from distill.families.shape import DRAFT_IDS, HeadShape
from distill.formats.gguf_file import GGUFFile, Metadata
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.formats.quant import BLOCK, WRITABLE, Quant
from distill.llamacpp.library import quantise
from distill.llamacpp.trimmed import HEAD_TOKENS
from distill.models.weights import Weights, open_gguf, takes_targets_tokenizer
from distill.util.errors import DistillError, WrongTarget
from distill.util.files import atomic, scratch_folder
from distill.util.machine import require_disk
from distill.util.progress import note
from distill.util.units import show_shares

MADE_BY = "draftsmith.format"
TRANSPLANTED = "draftsmith.transplanted"  # and not trained since
FORMAT = 1

_HEAD = ("output.weight", "output.bias")


@dataclass(frozen=True)
class _Contents:
    architecture: str
    metadata: Metadata
    tensors: dict[str, LazyTensor]


def convert(
    model: Path,
    out: Path,
    quant: Quant | None,
    *,
    family: Family | None = None,
    match: Metadata | None = None,
    name: str | None = None,
    head: Quant | None = None,
    f16_layers: int = 0,
    head_tokens: Sequence[int] = (),
) -> None:
    """Writes `model` to `out`. Without `quant`, a GGUF keeps its types and a folder becomes F16.

    Only a draft head needs its `family` given. `head` is the type of the output matrix, which our
    decoder computes only for `head_tokens`, if there are any.
    """
    floats = Type.F32 if quant and quant.type == Type.F32 else Type.F16
    if model.is_file():
        contents = _from_gguf(model)
    else:
        keys = match if takes_targets_tokenizer(model) else None
        contents = _from_folder(Weights(model, head=family), floats, name or model.name, keys)
    if match:
        contents = _matched(contents, match)
    metadata = contents.metadata | {MADE_BY: GGUFValue(FORMAT, GGUFValueType.UINT32)}
    if head_tokens:
        _require_trimmable(model, contents.architecture)
        ids = sorted(map(int, head_tokens))
        metadata[HEAD_TOKENS] = GGUFValue(ids, GGUFValueType.ARRAY, GGUFValueType.INT32)
    tensors = contents.tensors
    if quant and family and not family.capabilities.loads:
        tensors = _quantised_here(contents, quant, head or quant)
        quant = None
    size = sum(tensor.size for tensor in tensors.values())
    if not quant or (model.is_dir() and quant.type == floats):
        require_disk(size, out)
        with atomic(out) as result:
            write_gguf(result, contents.architecture, metadata, tensors)
        return
    require_disk(2 * size, out)
    if head and tensors["token_embd.weight"].dims[-1] % quant.block:
        head = None
    with atomic(out) as result, scratch_folder(out.parent) as scratch:
        write_gguf(scratch / "wide.gguf", contents.architecture, metadata, tensors)
        quantise(scratch / "wide.gguf", result, quant, head=head, f16_layers=f16_layers)
    if any(t.dims[-1] % quant.block for t in tensors.values() if len(t.dims) == 2):
        shares = show_shares(tensor_types(out))
        note(f"{quant.name} needs widths divisible by {quant.block}, so {out.name} is {shares}.")


def _require_trimmable(model: Path, architecture: str) -> None:
    if not capabilities_of(architecture).trimmable:
        names = (family.name for family in FAMILIES if family.capabilities.trimmable)
        raise DistillError(
            f"the head of {model} ({architecture}) can't be trimmed. "
            f"Leave out --head-tokens, or use one of: {', '.join(names)}."
        )


def tensor_types(model: Path | GGUFFile) -> dict[str, float]:
    """Gives the share of a GGUF's matrix weights in each type."""
    counts: Counter[str] = Counter()
    for tensor in (open_gguf(model) if isinstance(model, Path) else model).tensors.values():
        if len(tensor.dims) > 1:
            counts[tensor.type.name] += prod(tensor.dims)
    return {kind: count / counts.total() for kind, count in counts.most_common()}


def _from_folder(weights: Weights, matrices: Type, name: str, keys: Metadata | None) -> _Contents:
    weights.verify()
    family = weights.family
    shape = weights.shape
    tensors = {}
    all_dims = shape.tensors()
    if shape.rope.get("rope_type") == "llama3":
        divisors = llama3_divisors(shape.rope, shape.head_size)
        tensors[ROPE_DIVISORS] = LazyTensor(divisors.shape, Type.F32, lambda: divisors)
    if ignored := ", ".join(key for key in YARN_RAMP if key in shape.rope):
        note(
            f"warning: llama.cpp ignores YaRN's {ignored}, so it runs {name} a little differently."
        )
    for stored in family.gguf_tensors(shape):
        dims = stored.dims(all_dims)
        kind = Type.F32 if stored.stays_f32(all_dims) else matrices
        tensors[stored.name] = LazyTensor.of_floats(dims, kind, partial(stored.pack, weights.read))
    if isinstance(shape, HeadShape) and "head.weight" in all_dims:
        tensors[DRAFT_IDS] = LazyTensor((shape.draft_vocab,), Type.I64, weights.draft_ids)
    file_type = LlamaFileType.ALL_F32 if matrices == Type.F32 else LlamaFileType.MOSTLY_F16
    general = {
        "general.name": GGUFValue(name, GGUFValueType.STRING),
        "general.file_type": GGUFValue(int(file_type), GGUFValueType.UINT32),
    }
    if keys and len(keys[TOKENS].value) > shape.vocab:
        problem = f"it has {shape.vocab} tokens, and the target has {len(keys[TOKENS].value)}"
        raise WrongTarget("this target", name, [problem])
    keys = keys or tokenizer_keys(weights.path, shape.vocab)
    metadata = general | write_metadata(family, shape) | keys
    return _Contents(family.name, metadata, tensors)


def _from_gguf(path: Path) -> _Contents:
    file = open_gguf(path)
    if TOKENS not in file.metadata or "token_embd.weight" not in file.tensors:
        raise DistillError(f"{path} has no vocabulary or no embedding. Give a language model.")
    tensors = {
        name: LazyTensor(tensor.dims, tensor.type, tensor.copy)
        for name, tensor in file.tensors.items()
    }
    return _Contents(file.architecture, file.metadata, tensors)


def _matched(contents: _Contents, keys: Metadata) -> _Contents:
    own = {key: value for key, value in contents.metadata.items() if key.startswith("tokenizer.")}
    tensors = dict(contents.tensors)
    metadata = dict(contents.metadata)
    if keys[TOKENS].value != own[TOKENS].value:
        transplant = Transplant(load_vocabulary(keys, "the target"), load_vocabulary(own))
        if not np.array_equal(transplant.rows, np.arange(len(own[TOKENS].value))):
            tensors |= _transplanted(contents, transplant)
            metadata.pop(HEAD_TOKENS, None)
        if transplant.builds:
            metadata[TRANSPLANTED] = GGUFValue(True, GGUFValueType.BOOL)
            note(
                f"{np.mean(transplant.rows < 0):.0%} of the tokens were built from pieces. "
                "Training heals them: distill run --teacher TARGET --student DRAFT"
            )
    size = GGUFValue(len(keys[TOKENS].value), GGUFValueType.UINT32)
    metadata = {key: value for key, value in metadata.items() if key not in own} | keys
    metadata[f"{contents.architecture}.vocab_size"] = size
    return replace(contents, metadata=metadata, tensors=tensors)


def _transplanted(contents: _Contents, transplant: Transplant) -> dict[str, LazyTensor]:
    if DRAFT_IDS in contents.tensors:
        raise DistillError(
            "a head serves only the model that it was trained on, and this target has "
            f"other tokens. Make one for it: distill run --method {contents.architecture}"
        )
    embedding = contents.tensors["token_embd.weight"]
    heads = {name: t for name, t in contents.tensors.items() if name in _HEAD}
    if transplant.builds and capabilities_of(contents.architecture).trimmable:
        heads.setdefault("output.weight", embedding)
    return {
        "token_embd.weight": _rebuilt(embedding, transplant.rows, transplant.embedding),
        **{name: _rebuilt(head, transplant.rows, transplant.head) for name, head in heads.items()},
    }


def _rebuilt(
    table: LazyTensor, rows: np.ndarray, build: Callable[[np.ndarray], np.ndarray]
) -> LazyTensor:
    dims = (len(rows), *table.dims[1:])
    if rows.min() >= 0 and len(dims) > 1:  # whole rows move as they are, in any type
        return LazyTensor(dims, table.type, lambda: table.data()[rows])
    kind = table.type if table.type in WRITABLE else Type.Q8_0
    return LazyTensor.of_floats(dims, kind, lambda: build(table.floats()))


def _quantised_here(contents: _Contents, quant: Quant, head: Quant) -> dict[str, LazyTensor]:
    """Quantises an architecture that llama.cpp's quantiser does not know."""
    if quant.type not in WRITABLE or head.type not in WRITABLE:
        raise DistillError(
            f"a {contents.architecture} file can't be {quant.name}. "
            "Use F32, F16, Q8_0, Q5_0 or Q4_0."
        )

    def again(name: str, old: LazyTensor) -> LazyTensor:
        if len(old.dims) == 1 or old.dims[-1] % BLOCK:
            return old
        kind = head.type if name in _HEAD else quant.type
        return LazyTensor.of_floats(old.dims, kind, old.floats)

    return {name: again(name, tensor) for name, tensor in contents.tensors.items()}
