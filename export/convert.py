"""Converts any model to a GGUF, and can quantise it and give it another model's vocabulary."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, LlamaFileType
from gguf import GGMLQuantizationType as Type

from distill.export.tokenizer import TOKENS, load_vocabulary, tokenizer_keys
from distill.export.transplant import Transplant
from distill.families import FAMILIES, capabilities_of
from distill.families.family import Family, Stored
from distill.families.metadata import ROPE_DIVISORS, write_metadata
from distill.families.rope import llama3_divisors
from distill.families.shape import DRAFT_IDS, MASK_TOKEN, HeadShape
from distill.formats.gguf_file import GGUFFile, Metadata
from distill.formats.gguf_writer import LazyTensor, write_gguf
from distill.formats.quant import BLOCK, Q8_0, WRITABLE, Quant
from distill.llamacpp.bindings.quantiser import quantise, quantised
from distill.llamacpp.model import HEAD_TOKENS
from distill.models.licence import read_licence
from distill.models.lineage import base_model_keys, base_models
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
    source: Path | GGUFFile,
    out: Path,
    quant: Quant | None,
    *,
    family: Family | None = None,
    match: Metadata | None = None,
    name: str | None = None,
    head: Quant | None = None,
    f16_layers: int = 0,
    head_tokens: Sequence[int] = (),
    types: Mapping[str, Quant] | None = None,
    advise: bool = True,
) -> None:
    """Writes a model to `out`. Without `quant`, a GGUF keeps its types and a folder becomes F16.

    Only a draft head needs its `family` given. `head` is the type of the output matrix, which our
    decoder computes only for `head_tokens`, if there are any. A folder's matrices may each have
    their own of `types`, and any other is then Q8_0. With `advise`, it says how to heal a
    transplant.
    """
    floats = Type.F32 if types is not None or (quant and quant.type == Type.F32) else Type.F16
    model = source if isinstance(source, Path) else source.parts[0]
    # Q8_0 gives every matrix one type, so it needs neither a wide file nor llama.cpp's presets.
    is_uniform = quant == Q8_0 and head in (None, Q8_0) and types is None and not f16_layers
    stored = Type.Q8_0 if is_uniform and not (family or match) else floats
    if model.is_file():
        contents = _from_gguf(open_gguf(source) if isinstance(source, Path) else source)
    else:
        weights = Weights(model, head=family)
        contents = _from_folder(weights, stored, name or model.name, match)
    if match:
        contents = _matched(contents, match, advise)
    metadata = contents.metadata | {MADE_BY: GGUFValue(FORMAT, GGUFValueType.UINT32)}
    if head_tokens:
        _require_trimmable(model, contents.architecture)
        ids = sorted(map(int, head_tokens))
        metadata[HEAD_TOKENS] = GGUFValue(ids, GGUFValueType.ARRAY, GGUFValueType.INT32)
    tensors = contents.tensors
    if quant and types is not None:
        tensors = _typed(contents, _stored_types(Weights(model), types, head or Q8_0, f16_layers))
        metadata |= _type_keys(quant.name)
        quant = None
    elif quant and family and not family.capabilities.loads:
        tensors = _quantised_here(contents, quant, head or quant)
        quant = None
    size = sum(tensor.size for tensor in tensors.values())
    if not quant or (model.is_dir() and quant.type == stored):
        require_disk(size, out)
        with atomic(out) as result:
            write_gguf(result, contents.architecture, metadata, tensors)
    else:
        require_disk(2 * size, out)
        table = tensors.get("token_embd.weight") or tensors.get(_HEAD[0])
        if table and table.dims[-1] % quant.block:
            head = None
        with atomic(out) as result, scratch_folder(out.parent) as scratch:
            write_gguf(scratch / "wide.gguf", contents.architecture, metadata, tensors)
            quantise(scratch / "wide.gguf", result, quant, head=head, f16_layers=f16_layers)
    if quant and any(t.dims[-1] % quant.block for t in tensors.values() if len(t.dims) == 2):
        shares = show_shares(tensor_types(out))
        note(f"{quant.name} needs widths divisible by {quant.block}, so {out.name} is {shares}.")


def _type_keys(name: str) -> Metadata:
    file_type = LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]
    keys = {"general.file_type": int(file_type)}
    if name not in ("F32", "F16"):
        keys["general.quantization_version"] = GGML_QUANT_VERSION
    return {key: GGUFValue(value, GGUFValueType.UINT32) for key, value in keys.items()}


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


def _from_folder(weights: Weights, matrices: Type, name: str, match: Metadata | None) -> _Contents:
    weights.verify()
    family = weights.family
    shape = weights.shape
    if isinstance(shape, HeadShape):
        weights.require_known_tensors()
    tensors = {}
    all_dims = shape.tensors()
    if shape.rope.get("rope_type") == "llama3":
        divisors = llama3_divisors(shape.rope, shape.head_size)
        tensors[ROPE_DIVISORS] = LazyTensor(divisors.shape, Type.F32, lambda: divisors)
    for stored in family.gguf_tensors(shape):
        dims = stored.dims(all_dims)
        kind = Type.F32 if stored.stays_f32(all_dims) else matrices
        kind = Type.F16 if kind == Type.Q8_0 and dims[-1] % BLOCK else kind
        tensors[stored.name] = LazyTensor(dims, kind, partial(_packed, weights, stored, kind))
    if isinstance(shape, HeadShape) and "head.weight" in all_dims:
        tensors[DRAFT_IDS] = LazyTensor((shape.draft_vocab,), Type.I64, weights.draft_ids)
    general = {"general.name": GGUFValue(name, GGUFValueType.STRING)} | _type_keys(matrices.name)
    keys = match if takes_targets_tokenizer(weights.path) else None
    if keys and len(keys[TOKENS].value) > shape.vocab:
        problem = f"it has {shape.vocab} tokens, and the target has {len(keys[TOKENS].value)}"
        raise WrongTarget("this target", name, [problem])
    only_drafts = bool(match) or isinstance(shape, HeadShape)
    keys = keys or tokenizer_keys(weights.path, shape.vocab, exact=not only_drafts)
    metadata = general | read_licence(weights.path).metadata() | keys
    metadata |= base_model_keys(base_models(weights.path)) | write_metadata(family, shape)
    return _Contents(family.name, metadata, tensors)


def _packed(weights: Weights, stored: Stored, kind: Type) -> np.ndarray:
    values = stored.pack(weights.read)
    if kind == Type.Q8_0 and not np.isfinite([values.min(), values.max()]).all():
        raise DistillError(
            f"{weights.name} has NaN or infinite weights in {stored.name}, which can't be "
            "quantised. Download it again, or use an earlier checkpoint."
        )
    return values if kind == Type.F32 else quantised(values, kind)


def _from_gguf(file: GGUFFile) -> _Contents:
    path = file.parts[0]
    if TOKENS not in file.metadata or not {"token_embd.weight", "fc.weight"} & {*file.tensors}:
        raise DistillError(f"{path} has no vocabulary or no embedding. Give a language model.")
    tensors = {
        name: LazyTensor(tensor.dims, tensor.type, tensor.copy)
        for name, tensor in file.tensors.items()
    }
    return _Contents(file.architecture, file.metadata, tensors)


def _matched(contents: _Contents, keys: Metadata, advise: bool) -> _Contents:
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
        if transplant.builds and advise:
            note(
                f"{np.mean(transplant.rows < 0):.0%} of the tokens were built from pieces. "
                "Training heals them: distill run --teacher TARGET --student DRAFT"
            )
    size = GGUFValue(len(keys[TOKENS].value), GGUFValueType.UINT32)
    metadata = {key: value for key, value in metadata.items() if key not in own} | keys
    if f"{contents.architecture}.block_size" in metadata and MASK_TOKEN in own:
        metadata[MASK_TOKEN] = own[MASK_TOKEN]
    metadata[f"{contents.architecture}.vocab_size"] = size
    return replace(contents, metadata=metadata, tensors=tensors)


def _transplanted(contents: _Contents, transplant: Transplant) -> dict[str, LazyTensor]:
    if {DRAFT_IDS, "fc.weight"} & {*contents.tensors}:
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
    return LazyTensor(dims, kind, lambda: quantised(build(table.floats()), kind))


def _quantised_here(contents: _Contents, quant: Quant, head: Quant) -> dict[str, LazyTensor]:
    """Quantises an architecture that llama.cpp's quantiser does not know."""
    if quant.type not in WRITABLE or head.type not in WRITABLE:
        raise DistillError(
            f"a {contents.architecture} file can't be {quant.name}. "
            "Use F32, F16, Q8_0, Q5_0 or Q4_0."
        )
    kinds = {name: (head if name in _HEAD else quant).type for name in contents.tensors}
    return _typed(contents, kinds)


def _stored_types(
    weights: Weights, types: Mapping[str, Quant], head: Quant, f16_layers: int
) -> dict[str, Type]:
    """A tensor that holds several matrices takes the finest type, whose grid has the others'."""
    dims = weights.shape.tensors()
    kinds = dict.fromkeys(("token_embd.weight", _HEAD[0]), head.type)
    for stored in weights.family.gguf_tensors(weights.shape):
        layer = stored.parts[0].partition(".")[0]
        if layer.isdecimal() and not stored.stays_f32(dims):
            own = (types.get(part, Q8_0) for part in stored.parts)
            finest = max(own, key=lambda quant: quant.bytes_per_weight)
            kinds[stored.name] = Type.F16 if int(layer) < f16_layers else finest.type
    return kinds


def _typed(contents: _Contents, kinds: dict[str, Type]) -> dict[str, LazyTensor]:
    def again(name: str, old: LazyTensor) -> LazyTensor:
        if name not in kinds or len(old.dims) == 1 or old.dims[-1] % BLOCK:
            return old
        return LazyTensor.of_floats(old.dims, kinds[name], old.floats)

    return {name: again(name, tensor) for name, tensor in contents.tensors.items()}
