"""Turns what a user calls a model into a local folder or file."""

import glob
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from distill.util.errors import DistillError
from distill.util.files import cache_home, write_json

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
]
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[\w.-]+|/.+\.gguf)?")  # perhaps with one of its GGUFs
_PART = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


def sibling_of(name: str) -> str | None:
    """Names the off-the-shelf draft for a model of this name, if one is known."""
    for pattern, sibling in _SIBLINGS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return None if sibling == SHORT_NAMES.get(name.lower(), name) else sibling
    return None


def hub_id(model: str | Path) -> str | None:
    """Names the repository that a model stands for, unless it is a local path."""
    named = _NAME.fullmatch(SHORT_NAMES.get(str(model).lower(), str(model)))
    if not named or Path(model).exists() or named[1].lower().endswith(".gguf"):
        return None
    return None if named[2] and Path(Path(model).parts[0]).exists() else named[1]


def fetch(model: str | Path, *, weights: bool = True) -> Path:
    """Gives a local path for `model`. A repository's safetensors are fetched only if asked for."""
    path = Path(model).expanduser()
    if str(model) and path.exists():
        return path
    if not (repo := hub_id(model)):
        raise DistillError(
            f"there is no model at {model}. "
            "Give a GGUF file, a transformers folder, or a hub id such as owner/name."
        )
    if str(model).startswith(repo) and (file := str(model)[len(repo) + 1 :]):
        return _fetch_gguf(repo, file)
    patterns = [*_METADATA, "model*.safetensors"] if weights else _METADATA
    folder = _download(repo, *patterns)
    if not any(folder.glob("*config.json")) and _ggufs(repo):
        return _fetch_gguf(repo, "")
    return folder


def known_config(model: str | Path) -> Path | None:
    """Gives a folder with only the shape of a well-known model."""
    repo = SHORT_NAMES.get(str(model).lower(), str(model)).lower()
    known = tomllib.loads((files(__package__) / "known.toml").read_text("utf-8"))
    if not (config := {name.lower(): value for name, value in known.items()}.get(repo)):
        return None
    write_json((folder := cache_home() / "configs" / repo) / "config.json", config)
    return folder


def _fetch_gguf(repo: str, wanted: str) -> Path:
    """Fetches all parts of a GGUF, by its file's name or by its quantisation."""
    if not wanted.lower().endswith(".gguf"):
        label = re.compile(rf"(?<![a-z\d]){re.escape(wanted)}[./-]", re.IGNORECASE)
        listed = _ggufs(repo)
        found = [name for name in listed if not wanted or label.search(name)]
        if len(found) != 1:
            raise DistillError(
                f"{repo} has these GGUFs: {', '.join(listed) or 'none that could be listed'}. "
                f"Name one, as {repo}/FILE.gguf"
            )
        wanted = found[0]
    path = _download(repo, _PART.sub(r"-?????\1", glob.escape(wanted))) / wanted
    if not path.is_file():
        raise DistillError(f"{repo} has no file {wanted}. Give {repo} alone to see its GGUFs.")
    return path


def _ggufs(repo: str) -> list[str]:
    """Lists the models among its files, by their first parts."""
    names = (name for name in _listing(repo) if name.endswith(".gguf") and "mmproj" not in name)
    return [name for name in names if not _PART.search(name) or "-00001-of-" in name]


def _listing(repo: str) -> list[str]:
    from huggingface_hub import model_info

    try:
        return [file.rfilename for file in model_info(repo).siblings or []]
    except Exception:  # offline or refused: `snapshot_download` tries the cache, and says which
        return []


@cache
def _download(repo: str, *patterns: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils import filter_repo_objects, tqdm

    class DelayedBar(tqdm):
        """Stays silent when everything is already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    nested = [] if "/" in patterns[0] else ["*/*"]
    wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": nested}
    try:
        # File by file, since some mirrors lack the listing that `snapshot_download` asks for.
        if names := list(filter_repo_objects(_listing(repo), **wanted)):
            paths = [hf_hub_download(repo, name, tqdm_class=DelayedBar) for name in names]
            return Path(paths[0]).parents[names[0].count("/")]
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
