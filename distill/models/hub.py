"""Turns what a user calls a model into a local folder or file."""

import glob
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path

from distill.models.repository import Repository, repository
from distill.util.errors import DistillError
from distill.util.files import cache_home, write_json
from distill.util.progress import note

SHORT_NAMES = {
    "falcon-180b": "tiiuae/falcon-180B",
    "falcon-40b": "tiiuae/falcon-40b",
    "falcon-7b": "tiiuae/falcon-7b",
    "llama-3.1-70b": "meta-llama/Llama-3.1-70B-Instruct",
    "qwen2.5-72b": "Qwen/Qwen2.5-72B-Instruct",
    "qwen3-32b": "Qwen/Qwen3-32B",
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.3",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}

# The smallest published model with the same vocabulary, by a pattern in the target's name.
_SIBLINGS = {
    r"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"qwen2\.5.coder": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"qwen2\.5": "Qwen/Qwen2.5-0.5B-Instruct",
    r"qwen3(?![.\d])": "Qwen/Qwen3-0.6B",
    r"llama.3\.[123]": "meta-llama/Llama-3.2-1B-Instruct",
    r"falcon.(40|180)b": "tiiuae/falcon-7b",
    r"\bgpt2": "distilbert/distilgpt2",
}

_METADATA = [
    *("*config.json", "*.index.json", "tokenizer*", "*tokens*.json", "chat_template.*"),
    *("vocab.json", "merges.txt", "README.md", "adapter_model.safetensors"),
    "additional_chat_templates/*.jinja",
]
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[\w.-]+|/.+\.gguf)?")  # perhaps with one of its GGUFs
_REVISION = re.compile(r"@([\w.-]+)")
_SIDECAR = re.compile(r"(mtp|eagle3|dflash|dspark)-[^/]*$|(^|[/.])imatrix[^/]*$")
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


def sibling_of(name: str) -> str | None:
    """Names the off-the-shelf draft for a model of this name, if one is known."""
    for pattern, sibling in _SIBLINGS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return None if sibling == SHORT_NAMES.get(name.lower(), name) else sibling
    return None


def hub_id(model: str | Path) -> str | None:
    """Names the repository that a model stands for, unless it is a local path."""
    named = _parsed(model)
    if not named or Path(model).exists() or named[1].lower().endswith(".gguf"):
        return None
    return None if named[2] and Path(Path(model).parts[0]).exists() else named[1]


def _parsed(model: str | Path) -> re.Match[str] | None:
    name = _REVISION.sub("", str(model), 1)
    return _NAME.fullmatch(SHORT_NAMES.get(name.lower(), name))


def fetch(model: str | Path, *, weights: bool = True) -> Path:
    """Gives a local path for `model`. A repository's safetensors are fetched only if asked for."""
    path = Path(model).expanduser()
    if str(model) and path.exists():
        return path
    if not (hub_id(model) and (named := _parsed(model))):
        raise DistillError(
            f"there is no model at {model}. "
            "Give a GGUF file, a transformers folder, or a hub id such as owner/name."
        )
    revision = _REVISION.search(str(model))
    repo = repository(named[1], revision[1] if revision else "main")
    if named[2] or (_ggufs(repo) and not repo.matching("*.safetensors")):
        return _fetch_gguf(repo, (named[2] or "")[1:])
    if weights and repo.failure and not repo.matching("*.safetensors"):
        raise repo.failure
    return repo.download(*_METADATA, *["model*.safetensors"] * weights)


def known_config(model: str | Path) -> Path | None:
    """Gives a folder with only the shape of a well-known model."""
    repo = SHORT_NAMES.get(str(model).lower(), str(model)).lower()
    known = tomllib.loads((files(__package__) / "known.toml").read_text("utf-8"))
    if not (config := {name.lower(): value for name, value in known.items()}.get(repo)):
        return None
    write_json((folder := cache_home() / "configs" / repo) / "config.json", config)
    return folder


def _fetch_gguf(repo: Repository, wanted: str) -> Path:
    """Fetches all parts of a GGUF, by its file's name or by its quantisation."""
    if not wanted.lower().endswith(".gguf"):
        wanted = _chosen(repo, wanted)
    parts = _PART.sub(r"-?????\1", glob.escape(wanted))
    if wanted not in repo.matching(parts):
        raise repo.failure or DistillError(
            f"{repo.name} has no file {wanted}. Give {repo.name} alone to see its GGUFs."
        )
    return repo.download(parts) / wanted


@cache
def _chosen(repo: Repository, quant: str) -> str:
    """Takes the first file of that quantisation, as llama.cpp does."""
    label = re.compile(rf"(?<![a-z\d]){re.escape(quant)}[./-]", re.IGNORECASE)
    listed = _ggufs(repo)
    found = [name for name in listed if not quant or label.search(name)]
    if not found or (len(found) > 1 and not quant):
        raise repo.failure or DistillError(
            f"{repo.name} has these GGUFs: {', '.join(listed) or 'none'}. "
            f"Name one, as {repo.name}/FILE.gguf"
        )
    if len(found) > 1:
        note(f"{repo.name} has {len(found)} {quant} files. The first is used: {found[0]}")
    if heads := [name for name in repo.matching("*eagle3-*.gguf") if name not in listed]:
        note(f"{repo.name} has a draft for it. Try --draft {repo.name}/{heads[0]}")
    return found[0]


def _ggufs(repo: Repository) -> list[str]:
    """Lists the models among its files, by their first parts. A repository may hold only drafts."""
    names = [name for name in repo.files if name.endswith(".gguf") and "mmproj" not in name]
    names = [name for name in names if not _PART.search(name) or "-00001-of-" in name]
    return [name for name in names if not _SIDECAR.search(name)] or names
