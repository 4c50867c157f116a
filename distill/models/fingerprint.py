"""Identifies a model by the files that it is read from."""

import hashlib
from pathlib import Path

from distill.formats.gguf_file import split_parts
from distill.util.files import digest, fingerprint, read_json

_INDEX = "model.safetensors.index.json"
_READ = (
    *("*config.json", "*.safetensors", _INDEX),
    *("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "*.jinja", "additional_chat_templates/*.jinja"),
)


def model_fingerprint(path: Path) -> str:
    """It survives a move. An adapter's folder stands only for itself, and not for its base."""
    if path.is_file():
        return fingerprint(split_parts(path))
    names = {file.relative_to(path).as_posix() for pattern in _READ for file in path.glob(pattern)}
    present = sorted(name for name in names | _shards(path) if (path / name).is_file())
    return digest(present, fingerprint([path / name for name in present]))


def _shards(folder: Path) -> set[str]:
    """An index may name files anywhere."""
    shards = read_json(index).get("weight_map") if (index := folder / _INDEX).is_file() else None
    return set(map(str, shards.values())) if isinstance(shards, dict) else set()


def sampled_fingerprint(path: Path) -> str:
    """Gives what runs before format 3, and recordings of that time, know a model by.

    It misses most edits, so it serves only to recognise those once.
    """
    patterns = ("config.json", "tokenizer*", "*.jinja", "*.safetensors")
    files = [file for pattern in patterns for file in sorted(path.glob(pattern))]
    state = hashlib.sha256()
    for name in split_parts(path) if path.is_file() else files:
        size = name.stat().st_size
        state.update(str(size).encode())
        with name.open("rb") as file:
            for offset in range(0, size, max(size // 256, 1 << 16)):
                file.seek(offset)
                state.update(file.read(1 << 16))
    return state.hexdigest()[:16]
