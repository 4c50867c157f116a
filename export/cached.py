"""A command that needs a GGUF gets one here, whatever form the model came in."""

from pathlib import Path

from distill.export.convert import convert
from distill.families.family import Family
from distill.formats.quant import Q8_0
from distill.models.locating import locate, short_name
from distill.models.weights import Weights, model_fingerprint, open_gguf
from distill.util.files import cache_home, digest, fingerprint
from distill.util.progress import note

FORMAT = 2  # Raise it when a folder converts otherwise, so that no older result is used.


def as_gguf(model: str | Path, head: Family | None = None) -> Path:
    """Anything but a GGUF is converted once, into the cache."""
    path = locate(model)
    if path.is_file():
        return open_gguf(path).parts[0]
    name = short_name(model)
    beside = sorted([*path.glob("generation_config.json"), *path.glob("*/*.jinja")])
    key = digest(model_fingerprint(path), fingerprint(beside))
    converted = cache_home() / f"gguf-{FORMAT}" / key / f"{name}-Q8_0.gguf"
    if not converted.exists():
        Weights(path, str(model), head).verify()
        converted.parent.mkdir(parents=True, exist_ok=True)
        note(f"Converting {model} to Q8_0, once, into {converted}")
        convert(path, converted, Q8_0, name=name, family=head)
    return converted
