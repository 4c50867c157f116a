"""A command that needs a GGUF gets one here, whatever form the model came in."""

from pathlib import Path

from distill.export.convert import convert
from distill.export.tokenizer import vocabulary_keys
from distill.families.family import Family
from distill.formats.quant import Q8_0
from distill.models.fingerprint import model_fingerprint
from distill.models.licence import read_licence
from distill.models.locating import locate, short_name
from distill.models.weights import Weights, open_gguf, takes_targets_tokenizer
from distill.util.files import cache_home, digest
from distill.util.privacy import private_folder
from distill.util.progress import note

FORMAT = 3  # Raise it when a folder converts otherwise, so that no older result is used.


def as_gguf(model: str | Path, head: Family | None = None, target: Path | None = None) -> Path:
    """Anything but a GGUF is converted once, into the cache. A head may depend on its `target`."""
    path = fetch_convertible(model, head)
    if path.is_file():
        return open_gguf(path).parts[0]
    converted = cached_path(model, path, target if head else None)
    if not converted.exists():
        Weights(path, str(model), head).verify()
        private_folder(converted.parent)  # The model may be a private run's student.
        note(f"Converting {model} to Q8_0, once, into {converted}")
        keys = vocabulary_keys(target) if target and takes_targets_tokenizer(path) else None
        convert(path, converted, Q8_0, name=short_name(model), family=head, match=keys)
    return converted


def fetch_convertible(model: str | Path, head: Family | None, matched: bool = False) -> Path:
    """Fetches a model's weights only once its config and its tokenizer have been accepted.

    A model that is to be `matched` gets another's tokenizer, so its own need not be exact.
    """
    if (path := locate(model, weights=False)).is_dir():
        to_fetch = Weights(path, str(model), head).missing_bytes
        if to_fetch and not takes_targets_tokenizer(path):
            vocabulary_keys(path, exact=not (matched or head))
    return locate(model)


def cached_path(model: str | Path, folder: Path, target: Path | None = None) -> Path:
    """Says where the GGUF of a model's `folder` is kept, once it has been made."""
    targets = [model_fingerprint(target)] if target else []
    key = digest(model_fingerprint(folder), repr(read_licence(folder)), *targets)
    return cache_home() / f"gguf-{FORMAT}" / key / f"{short_name(model)}-Q8_0.gguf"
