"""Identifies a model by the files that it is read from."""

from pathlib import Path

from distill.formats.gguf_file import split_parts
from distill.util.files import fingerprint


def model_fingerprint(path: Path) -> str:
    if path.is_file():
        return fingerprint(split_parts(path))
    patterns = ("config.json", "tokenizer*", "*.jinja", "*.safetensors")
    return fingerprint([file for pattern in patterns for file in sorted(path.glob(pattern))])
