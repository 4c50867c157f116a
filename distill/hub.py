"""From what a user calls a model to a local folder or file."""

import os
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from distill.errors import DistillError
from distill.files import write_json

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
    *("vocab.json", "merges.txt"),
]


def sibling_of(name: str) -> str | None:
    """The off-the-shelf draft for a model of this name, if one is known."""
    for pattern, sibling in _SIBLINGS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return None if sibling == SHORT_NAMES.get(name.lower(), name) else sibling
    return None


def cache_home() -> Path:
    if home := os.environ.get("DISTILL_CACHE"):
        return Path(home)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


def locate(model: str | Path, *, weights: bool = True) -> Path:
    """A local path for `model`. From the hub, the weights are fetched only if asked for."""
    path = Path(model).expanduser()
    if str(model) and path.exists():
        return path
    repo = SHORT_NAMES.get(str(model).lower(), str(model))
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) or repo.lower().endswith(".gguf"):
        raise DistillError(
            f"there is no model at {model}. "
            "Give a GGUF file, a transformers folder, or a hub id such as owner/name."
        )
    return _download(repo, *_METADATA, *["model*.safetensors"] * weights)


def locate_config(model: str | Path) -> Path:
    """Where the hub fails or refuses, a well-known model gets a folder with only its shape."""
    try:
        return locate(model, weights=False)
    except DistillError:
        repo = SHORT_NAMES.get(str(model).lower(), str(model)).lower()
        known = tomllib.loads((files(__package__) / "known.toml").read_text("utf-8"))
        if not (config := {name.lower(): value for name, value in known.items()}.get(repo)):
            raise
    write_json((folder := cache_home() / "configs" / repo) / "config.json", config)
    return folder


@cache
def _download(repo: str, *patterns: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, model_info, snapshot_download
    from huggingface_hub.utils import filter_repo_objects, tqdm

    class DelayedBar(tqdm):
        """Silent when everything is already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}

    try:
        listed = model_info(repo).siblings or []
    except Exception:  # offline or refused: `snapshot_download` tries the cache, and says which
        listed = []
    try:
        # File by file, since some mirrors lack the listing that `snapshot_download` asks for.
        if names := list(filter_repo_objects((file.rfilename for file in listed), **wanted)):
            paths = [hf_hub_download(repo, name, tqdm_class=DelayedBar) for name in names]
            return Path(paths[0]).parent
        return Path(snapshot_download(repo, tqdm_class=DelayedBar, **wanted))
    except errors.GatedRepoError:
        raise DistillError(
            f"{repo} is gated. To gain access:\n"
            f"  1. Accept its terms at https://huggingface.co/{repo}, and wait for any approval.\n"
            "  2. Make a read token at https://huggingface.co/settings/tokens\n"
            "  3. Run `hf auth login`, or set $HF_TOKEN, and repeat this command."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, ValueError) as error:
        raise DistillError(
            f"{repo} is not a local path, and the hub did not serve it "
            f"({str(error).strip().splitlines()[0]}). "
            "Check the name and the connection; for a private model, run: hf auth login"
        ) from None
