from pathlib import Path
from typing import Any

from distill.export.cached import fetch_convertible
from distill.export.convert import MADE_BY, convert, tensor_types
from distill.export.tokenizer import vocabulary_keys
from distill.export.trimming import common_tokens
from distill.formats.gguf_file import GGUFFile, is_gguf
from distill.formats.quant import Q8_0, quant_named
from distill.methods import fetched_head
from distill.methods.mtp.drafter import own_head
from distill.models.locating import locate, short_name
from distill.util.errors import DistillError
from distill.util.units import parse_count


def export_gguf(
    model: str | Path,
    out: str | Path,
    *,
    match: str | Path | None = None,
    quant: str | None = None,
    head_tokens: str | int | None = None,
    head_only: bool = False,
) -> dict[str, Any]:
    """Writes `model` as a GGUF, with the vocabulary of `match` if that is given.

    Without `quant`, a GGUF keeps its types and anything else becomes Q8_0. With `head_tokens`,
    our decoder drafts only that many common tokens, and those in the context. With `head_only`, it
    writes only a GGUF's multi-token head, which also drafts for that model's fine-tunes.

    Returns the file's `bytes`, and `types`: the share of its weights in each type.
    """
    out = Path(out)
    asked = quant_named(quant) if quant else None
    if out.exists() and not (out.is_file() and is_gguf(out) and MADE_BY in GGUFFile(out).metadata):
        raise DistillError(f"{out} exists and is not a GGUF of ours. Choose another --out.")
    if out.exists() and any(
        Path(given).exists() and out.samefile(given) for given in (model, match) if given
    ):
        raise DistillError(f"{out} is one of the inputs. Choose another --out.")
    target = locate(match, weights=False) if match else None
    keys = vocabulary_keys(target) if target else None
    count = 0 if head_tokens is None else parse_count(head_tokens)
    head = fetched_head(model, target)
    path = fetch_convertible(model, head, matched=bool(match))
    convert(
        _head_alone(model, path) if head_only else path,
        out,
        asked or (None if path.is_file() else Q8_0),
        family=head,
        match=keys,
        name=short_name(model),
        head=asked if count else None,
        head_tokens=common_tokens(keys or vocabulary_keys(path), count) if count else (),
    )
    return {"format": 1, "out": str(out), "bytes": out.stat().st_size, "types": tensor_types(out)}


def _head_alone(name: str | Path, path: Path) -> GGUFFile:
    """Gives a sidecar as llama.cpp's converter writes one, with the model's last norm."""
    if not (path.is_file() and (head := own_head(file := GGUFFile(path)))):
        raise DistillError(
            f"{name} is no GGUF with a multi-token head that llama.cpp can run. "
            "Give one that has, or leave out --head-only."
        )
    norms = {name: t for name, t in file.tensors.items() if name.startswith("output_norm.")}
    return file.altered(file.metadata, head.tensors | norms)
