"""Turns what a user calls a model into a GGUF or a transformers folder on this machine."""

import os
import shlex
from pathlib import Path

from distill.formats.gguf_file import split_parts
from distill.models import adapter, hub
from distill.models.repository import repository_at
from distill.util.errors import DistillError


def short_name(model: str | Path) -> str:
    return os.fsencode(Path(model).absolute().name).decode(errors="replace")


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """A folder's weights are fetched, or merged with an adapter, only if asked for."""
    path = hub.fetch(model, weights=weights)
    if path.is_file():
        return split_parts(path)[0]
    if adapter.is_adapter(path):
        return adapter.merged(path, weights=weights)
    return path


def how_to_convert(model: str, *, head: bool = False, pickled: bool = False) -> str:
    """Says how to get a GGUF of a folder or hub id that we can't convert."""
    repo = hub.hub_id(model) or repository_at(model)
    name = short_name(repo or model)
    source = ["--remote", repo] if repo else [model]
    commands = []
    if repo and pickled:  # The converter reads only safetensors from the hub.
        commands.append(["hf", "download", repo, "--local-dir", name])
        source = [name]
    flags = ["--target-model-dir", "TARGET_FOLDER"] if head else []
    flags += ["--outtype", "q8_0", "--outfile", f"{name}-Q8_0.gguf"]
    commands.append(["python", "convert_hf_to_gguf.py", *source, *flags])
    return (
        "Give a GGUF of it instead: a published one, as OWNER/NAME-GGUF:Q4_K_M, or one that you "
        f"make in a clone of llama.cpp with: {' && '.join(map(shlex.join, commands))}"
    )


def locate_config(model: str | Path) -> Path:
    """Where the hub fails or refuses, a well-known model still has its shape."""
    try:
        return locate(model, weights=False)
    except DistillError:
        if not (folder := hub.known_config(model)):
            raise
        return folder
