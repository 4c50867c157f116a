"""Turns what a user calls a model into a local folder or file."""

import glob
import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from distill.models.checkpoint import TOKENIZER_PATTERNS
from distill.models.licence import CARD, LICENCE_FILES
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
    "pythia-410m": "EleutherAI/pythia-410m",
    "pythia-70m": "EleutherAI/pythia-70m",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}

_METADATA = [
    *("*config.json", "*.index.json", "adapter_model.safetensors", CARD),
    *TOKENIZER_PATTERNS,
    *LICENCE_FILES,
]
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[\w.-]+|/.+\.gguf)?")  # perhaps with one of its GGUFs
_REVISION = re.compile(r"@([\w.-]+)")
HEAD_KINDS = "mtp|eagle3|dflash|dspark"  # llama.cpp looks for these in a file's name.
_SIDECAR = re.compile(rf"({HEAD_KINDS})-[^/]*$|(?i:(?:^|/)({HEAD_KINDS})/)|(?:^|[/.])imatrix[^/]*$")
# In any other spelling, a head's kind may also mark a whole model that includes such a head.
_LIKE_A_HEAD = re.compile(rf"(?<![a-z\d])({HEAD_KINDS}|assistant)(?![a-z\d])", re.IGNORECASE)
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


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
    repo = _repository_of(model, named[1])
    if named[2] or (_ggufs(repo) and not repo.matching("*.safetensors")):
        return _fetch_gguf(repo, (named[2] or "")[1:])
    if weights and repo.failure and not repo.matching("*.safetensors"):
        raise repo.failure
    return repo.download(*_METADATA, *["model*.safetensors"] * weights)


def sidecars(model: str | Path) -> list[str]:
    """Names one file of each kind of draft in a model's repository, at Q8_0 if there is one."""
    return _sidecars(_repository_of(model, name)) if (name := hub_id(model)) else []


def sidecars_among(files: Sequence[str]) -> dict[str, str]:
    """Gives one file by each kind of draft."""
    ranked = sorted(files, key=lambda file: ("q8_0" not in file.lower(), file), reverse=True)
    found = ((_SIDECAR.search(file), file) for file in ranked if file.endswith(".gguf"))
    return {match[n].lower(): file for match, file in found if match and (n := match.lastindex)}


def _sidecars(repo: Repository) -> list[str]:
    revision = "" if repo.revision == "main" else f"@{repo.revision}"
    return [f"{repo.name}/{file}{revision}" for file in sorted(sidecars_among(repo.files).values())]


def _repository_of(model: str | Path, name: str) -> Repository:
    revision = _REVISION.search(str(model))
    return repository(name, revision[1] if revision else "main")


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
    if not _SIDECAR.search(found[0]) and (heads := _sidecars(repo)):
        named = ", ".join(f"--draft {head}" for head in heads)
        note(f"{repo.name} has a draft for it. Try --draft auto, or {named}")
    return found[0]


def _ggufs(repo: Repository) -> list[str]:
    """Lists the models among its files, by their first parts. A repository may hold only drafts."""
    names = [name for name in repo.files if name.endswith(".gguf") and "mmproj" not in name]
    names = [name for name in names if not _PART.search(name) or "-00001-of-" in name]
    for doubtful in (_SIDECAR, _LIKE_A_HEAD):
        names = [name for name in names if not doubtful.search(name)] or names
    return names
