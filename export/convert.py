"""Any model as a GGUF: converted, quantised, and given another model's vocabulary."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType, LlamaFileType, TokenType

from distill.export.tokenizer import load_vocabulary, tokenizer_keys
from distill.export.transplant import Transplant
from distill.families.metadata import ROPE_DIVISORS, write_metadata
from distill.families.rope import llama3_divisors
from distill.formats.gguf_file import Metadata, Tensor
from distill.formats.gguf_writer import Pending, write_gguf
from distill.llamacpp import HEAD_TOKENS, MEDUSA, QUANTS, TRIMMABLE, quantise
from distill.methods.eagle3.layout import DRAFT_IDS, HeadShape
from distill.models.weights import Weights, open_gguf
from distill.util.errors import DistillError
from distill.util.files import atomic
from distill.util.machine import require_disk
from distill.util.progress import note

MADE_BY = "draftsmith.format"
TRANSPLANTED = "draftsmith.transplanted"  # and not trained since
FORMAT = 1

_TOKENS = "tokenizer.ggml.tokens"
_PRIOR, _FLAT = 0.1, 300  # of the guess that a token's use falls with its id
_TILE = 32  # llama.cpp's fastest kernels need row counts that divide by this
_HEAD = ("output.weight", "output.bias")
_WRITABLE = (Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_0, Type.Q4_0)  # by the gguf package


@dataclass(frozen=True)
class _Contents:
    architecture: str
    metadata: Metadata
    tensors: dict[str, Pending]


def check_quant(quant: str) -> str:
    if quant.upper() not in QUANTS:
        raise DistillError(f"--quant {quant} is unknown. Use one of: {', '.join(QUANTS)}.")
    return quant.upper()


def vocabulary_keys(model: Path) -> Metadata:
    """The `tokenizer.*` keys of a GGUF, or those that a folder converts to."""
    if model.is_file():
        keys = open_gguf(model).tokenizer_keys()
        if _TOKENS not in keys:
            raise DistillError(f"{model} has no vocabulary. Give a language model's GGUF.")
        return keys
    return tokenizer_keys(model, Weights(model).shape.vocab)


def common_tokens(keys: Metadata, count: int, uses: np.ndarray | None = None) -> list[int]:
    """About `count` tokens for a trimmed head: control tokens, the most used, then the earliest.

    Tokenizers number their tokens roughly by frequency.
    """
    size = len(keys[_TOKENS].value)
    uses = np.zeros(size) if uses is None else uses
    score = uses + (_PRIOR * uses.sum() + 1) / (np.arange(size) + _FLAT)
    if kinds := keys.get("tokenizer.ggml.token_type"):
        score[np.flatnonzero(np.array(kinds.value) == TokenType.CONTROL)[: count // 16]] = np.inf
    count = min(max(count // _TILE, 1) * _TILE, size)
    return sorted(np.argsort(-score, kind="stable")[:count].tolist())


def convert(
    model: Path,
    out: Path,
    quant: str | None,
    *,
    match: Metadata | None = None,
    name: str | None = None,
    head: str | None = None,
    f16_layers: int = 0,
    head_tokens: Sequence[int] = (),
) -> None:
    """Without `quant`, a GGUF keeps its types and a folder becomes F16.

    `head` is the output head's type. Our decoder computes it only for `head_tokens`, if given.
    """
    if model.is_file():
        contents = _from_gguf(model)
    else:
        contents = _from_folder(model, Type.F32 if quant == "F32" else Type.F16, name or model.name)
    if match:
        contents = _matched(contents, match)
    metadata = contents.metadata | {MADE_BY: GGUFValue(FORMAT, GGUFValueType.UINT32)}
    if head_tokens:
        if contents.architecture not in TRIMMABLE:
            raise DistillError(
                f"the head of {model} ({contents.architecture}) can't be trimmed. "
                f"Leave out --head-tokens, or use one of: {', '.join(TRIMMABLE)}."
            )
        ids = sorted(map(int, head_tokens))
        metadata[HEAD_TOKENS] = GGUFValue(ids, GGUFValueType.ARRAY, GGUFValueType.INT32)
    if quant and contents.architecture == MEDUSA:
        contents, quant = replace(contents, tensors=_quantised_here(contents, quant, head)), None
    written_as_asked = quant is None or (model.is_dir() and quant in ("F16", "F32"))
    size = sum(tensor.size for tensor in contents.tensors.values())
    require_disk(size if written_as_asked else 2 * size, out)
    with atomic(out) as result:
        if written_as_asked:
            write_gguf(result, contents.architecture, metadata, contents.tensors)
            return
        assert quant
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".", suffix=".partial") as scratch:
            wide = Path(scratch, "wide.gguf")
            write_gguf(wide, contents.architecture, metadata, contents.tensors)
            block = 256 if "_K" in quant else 32
            fits = contents.tensors["token_embd.weight"].dims[-1] % block == 0
            quantise(wide, result, quant, head=head if fits else None, f16_layers=f16_layers)
    if (
        any(t.dims[-1] % block for t in contents.tensors.values() if len(t.dims) == 2)
        and "Q" in quant
    ):
        shares = ", ".join(f"{share:.0%} {kind}" for kind, share in tensor_types(out).items())
        note(f"{quant} needs widths divisible by {block}, so {out.name} is {shares}.")


def tensor_types(path: Path) -> dict[str, float]:
    """The share of a GGUF's matrix weights in each type."""
    counts: Counter[str] = Counter()
    for tensor in open_gguf(path).tensors.values():
        if len(tensor.dims) > 1:
            counts[tensor.type.name] += prod(tensor.dims)
    return {kind: count / counts.total() for kind, count in counts.most_common()}


def _from_folder(folder: Path, matrices: Type, name: str) -> _Contents:
    weights = Weights(folder)
    weights.verify()
    family, shape = weights.family, weights.shape
    tensors, all_dims = {}, shape.tensors()
    if shape.rope.get("rope_type") == "llama3":
        divisors = llama3_divisors(shape.rope, shape.head_size)
        tensors[ROPE_DIVISORS] = Pending(divisors.shape, Type.F32, lambda: divisors)
    for stored in family.gguf_tensors(shape):
        dims = stored.dims(all_dims)
        kind = Type.F32 if len(dims) == 1 or stored.parts == ("positions.weight",) else matrices
        tensors[stored.name] = Pending.of_floats(dims, kind, partial(stored.pack, weights.read))
    if isinstance(shape, HeadShape):
        tensors[DRAFT_IDS] = Pending((shape.draft_vocab,), Type.I64, weights.draft_ids)
    file_type = LlamaFileType.ALL_F32 if matrices == Type.F32 else LlamaFileType.MOSTLY_F16
    general = {
        "general.name": GGUFValue(name, GGUFValueType.STRING),
        "general.file_type": GGUFValue(int(file_type), GGUFValueType.UINT32),
    }
    metadata = general | write_metadata(family, shape) | tokenizer_keys(folder, shape.vocab)
    return _Contents(family.name, metadata, tensors)


def _from_gguf(path: Path) -> _Contents:
    file = open_gguf(path)
    if _TOKENS not in file.metadata or "token_embd.weight" not in file.tensors:
        raise DistillError(f"{path} has no vocabulary or no embedding. Give a language model.")
    tensors = {
        name: Pending(tensor.dims, tensor.type, tensor.copy)
        for name, tensor in file.tensors.items()
    }
    return _Contents(file.architecture, file.metadata, tensors)


def _matched(contents: _Contents, keys: Metadata) -> _Contents:
    own = {key: value for key, value in contents.metadata.items() if key.startswith("tokenizer.")}
    tensors, metadata = dict(contents.tensors), dict(contents.metadata)
    if keys[_TOKENS].value != own[_TOKENS].value:
        transplant = Transplant(load_vocabulary(keys, "the target"), load_vocabulary(own))
        if not np.array_equal(transplant.rows, np.arange(len(own[_TOKENS].value))):
            tensors |= _transplanted(contents, transplant)
            metadata.pop(HEAD_TOKENS, None)
        if transplant.builds:
            metadata[TRANSPLANTED] = GGUFValue(True, GGUFValueType.BOOL)
            note(
                f"{np.mean(transplant.rows < 0):.0%} of the tokens were built from pieces. "
                "Training heals them: distill run --teacher TARGET --student DRAFT"
            )
    size = GGUFValue(len(keys[_TOKENS].value), GGUFValueType.UINT32)
    metadata = {key: value for key, value in metadata.items() if key not in own} | keys
    metadata[f"{contents.architecture}.vocab_size"] = size
    return replace(contents, metadata=metadata, tensors=tensors)


def _transplanted(contents: _Contents, transplant: Transplant) -> dict[str, Pending]:
    if DRAFT_IDS in contents.tensors:
        raise DistillError(
            "a head serves only the model that it was trained on, and this target has "
            f"other tokens. Make one for it: distill run --method {contents.architecture}"
        )
    embedding = contents.tensors["token_embd.weight"]
    heads = {name: t for name, t in contents.tensors.items() if name in _HEAD}
    if transplant.builds and contents.architecture in TRIMMABLE:  # these may have a head apart
        heads.setdefault("output.weight", embedding)
    return {
        "token_embd.weight": _rebuilt(embedding, transplant.rows, transplant.embedding),
        **{name: _rebuilt(head, transplant.rows, transplant.head) for name, head in heads.items()},
    }


def _rebuilt(
    table: Pending, rows: np.ndarray, build: Callable[[np.ndarray], np.ndarray]
) -> Pending:
    dims = (len(rows), *table.dims[1:])
    if rows.min() >= 0 and len(dims) > 1:  # whole rows move as they are, in any type
        return Pending(dims, table.type, lambda: table.data()[rows])

    def floats() -> np.ndarray:
        return build(Tensor(table.dims, table.type, table.data().view(np.uint8)).floats())

    return Pending.of_floats(dims, table.type if table.type in _WRITABLE else Type.Q8_0, floats)


def _quantised_here(contents: _Contents, quant: str, head: str | None) -> dict[str, Pending]:
    """For an architecture that llama.cpp's quantiser does not know."""
    if any(Type.__members__.get(name) not in _WRITABLE for name in (quant, head or quant)):
        raise DistillError(f"Medusa heads can't be {quant}. Use F32, F16, Q8_0, Q5_0 or Q4_0.")

    def again(name: str, old: Pending) -> Pending:
        if len(old.dims) == 1 or old.dims[-1] % _TILE:
            return old
        kind = Type[(head or quant) if name in _HEAD else quant]
        return Pending.of_floats(
            old.dims, kind, lambda: Tensor(old.dims, old.type, old.data().view(np.uint8)).floats()
        )

    return {name: again(name, tensor) for name, tensor in contents.tensors.items()}
