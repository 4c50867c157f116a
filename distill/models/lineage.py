"""Says which models on the hub a model was made from, and finds the heads published for those."""

import re
from functools import cache
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from distill.formats.gguf_file import GGUFFile, Metadata
from distill.models import hub
from distill.models.licence import CARD, card_header
from distill.models.repository import repository

_KEY = "general.base_model"
_HUB = "https://huggingface.co/"
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FORM = re.compile(r"(-(base|gguf|pt))+$", re.IGNORECASE)  # A head's name has none of these.
_KIND = re.compile(r"eagle-?3|dflash|dspark", re.IGNORECASE)
_MOST_BASES = 3
_MOST_RESULTS = 40


def base_models(model: Path) -> list[str]:
    """Reads a GGUF's `base_model` keys, or the card in a folder."""
    if model.is_dir():
        stated = card_header(model / CARD).get("base_model")
        names = stated if isinstance(stated, list) else [stated]
    else:
        file = GGUFFile(model)
        keys = (key for key in file.metadata if re.fullmatch(rf"{_KEY}\.\d+\.repo_url", key))
        names = [str(file.get(key)).removeprefix(_HUB) for key in keys]
    return [name for name in names if isinstance(name, str) and _ID.fullmatch(name)]


def base_model_keys(names: list[str]) -> Metadata:
    """Gives the keys that llama.cpp's converter writes for them."""
    keys = {f"{_KEY}.count": GGUFValue(len(names), GGUFValueType.UINT32)} if names else {}
    for number, name in enumerate(names):
        owner, model = name.split("/")
        fields = {"name": model, "organization": owner, "repo_url": _HUB + name}
        for field, value in fields.items():
            keys[f"{_KEY}.{number}.{field}"] = GGUFValue(value, GGUFValueType.STRING)
    return keys


def hub_heads(name: str | Path, model: Path) -> list[str]:
    """Names the most downloaded head of each kind, for this model and those it was made from.

    Only hub ids are searched for, so the name of a local file stays here.
    """
    known = [*filter(None, [hub.hub_id(name)]), *base_models(model)[:_MOST_BASES]]
    found: dict[str, str] = {}
    for repo in known:
        found = _search(repo) | found
    return sorted(found.values())


@cache
def _search(repo: str) -> dict[str, str]:
    from huggingface_hub import list_models

    if repository(repo, "main").failure:  # Unlike a search, this gives up on a silent network.
        return {}
    stem = _FORM.sub("", repo.split("/")[1])
    queries = (f"{stem} {kind}" for kind in (*hub.HEAD_KINDS.split("|"), "gguf"))
    try:
        listed = [
            own
            for query in queries
            for own in list_models(search=query, sort="downloads", limit=_MOST_RESULTS, full=True)
        ]
    except Exception:  # Mirrors have no search, and each HTTP client has errors of its own.
        return {}
    found: dict[str, str] = {}
    for own in listed:
        if re.search(rf"(?<![a-z\d.]){re.escape(stem)}(?![a-z\d])", own.id, re.IGNORECASE):
            files = [file.rfilename for file in own.siblings or ()]
            heads = {kind: f"{own.id}/{file}" for kind, file in hub.sidecars_among(files).items()}
            if "model.safetensors" in files and (kind := _KIND.search(own.id)):
                heads[kind[0].lower().replace("-", "")] = own.id
            found = heads | found
    return found
