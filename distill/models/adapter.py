"""Merges a LoRA adapter with its base, once, into a transformers folder in the cache."""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distill.formats.gguf_file import Tensor
from distill.formats.gguf_writer import LazyTensor
from distill.formats.safetensors_file import (
    EMBEDDING,
    HEAD,
    map_shard,
    map_shards,
    write_safetensors,
)
from distill.models import hub
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, fingerprint, read_json, write_json
from distill.util.machine import require_disk
from distill.util.progress import note

FORMAT = 2

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(r"base_model\.model\.(.+?)\.(?:lora_((?:embedding_)?[AB])(?:\.weight)?|(\w+))")
_BESIDE = ("tokenizer*", "*.jinja", "*tokens*.json", "vocab.json", "merges.txt")
_WAY_OUT = "Merge it with peft's merge_and_unload, and give the folder that you save."

Changes = dict[str, dict[str, Tensor]]  # by the base's tensor: A and B, or a whole new one


def is_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def merged(adapter: Path, *, weights: bool) -> Path:
    settings = read_json(adapter / _CONFIG)
    changes = _changes(adapter, settings)
    name = str(settings.get("base_model_name_or_path") or "")
    try:
        base = hub.fetch(name, weights=weights)
    except DistillError as error:
        raise DistillError(f"{adapter / _CONFIG} names a base that is missing: {error}") from None
    if not (base / "config.json").is_file():
        raise DistillError(f"the base of {adapter}, {name}, is no transformers folder. {_WAY_OUT}")
    # A hub snapshot's path names its revision, and its weights may not be here yet.
    own = [] if hub.hub_id(name) else sorted(base.glob("*.safetensors"))
    inputs = [*(f for f in sorted(adapter.iterdir()) if _is_input(f)), base / "config.json", *own]
    folder = cache_home() / f"merged-{FORMAT}" / digest(base.name, fingerprint(inputs))
    if not folder.exists():
        _write_settings(folder, adapter, base, changes, settings)
    if weights and not (folder / "model.safetensors").exists():
        note(f"Merging {adapter} with {name}, once, into {folder}")
        tensors = _tensors(adapter, map_shards(base), changes, settings)
        require_disk(sum(tensor.size for tensor in tensors.values()), folder)
        with atomic(folder / "model.safetensors") as scratch:
            write_safetensors(scratch, tensors)
    return folder


def _is_input(file: Path) -> bool:
    return any(file.match(pattern) for pattern in (_CONFIG, _WEIGHTS, *_BESIDE))


def _changes(adapter: Path, settings: dict[str, Any]) -> Changes:
    if not (adapter / _WEIGHTS).is_file():
        raise DistillError(f"{adapter} has no {_WEIGHTS}, and no pickle is loaded. {_WAY_OUT}")
    unusual = [key for key, value in settings.items() if value and key.startswith("use_")]
    changes: Changes = {}
    for key, tensor in map_shard(adapter / _WEIGHTS).items():
        match = _KEY.fullmatch(key.replace(".base_layer.", "."))
        if not match or (match[3] and ("lora" in key or match[3] not in ("weight", "bias"))):
            unusual.append(key)
        else:
            changes.setdefault(f"{match[1]}.{match[3] or 'weight'}", {})[match[2] or "all"] = tensor
    if settings.get("peft_type") != "LORA" or set(unusual) - {"use_rslora"}:
        raise DistillError(f"{adapter} is not a plain LoRA adapter. {_WAY_OUT}")
    return changes


def _unties(changes: Changes, settings: dict[str, Any]) -> bool:
    """In peft, a change to the embedding or to the head leaves the other as it was."""
    embedding = any(map(EMBEDDING.search, changes)) and not settings.get("ensure_weight_tying")
    return embedding or HEAD in changes


def _tied_head(base: dict[str, Tensor], changes: Changes, settings: dict[str, Any]) -> Tensor:
    """A saved embedding replaces the shared weights, unless it is a copy in `modules_to_save`."""
    copies = tuple(f"{module}.weight" for module in settings.get("modules_to_save") or ())
    saved = {n: c["all"] for n, c in changes.items() if "all" in c and not n.endswith(copies)}
    return next(table for name, table in (*saved.items(), *base.items()) if EMBEDDING.search(name))


def _write_settings(
    folder: Path, adapter: Path, base: Path, changes: Changes, settings: dict[str, Any]
) -> None:
    config = read_json(base / "config.json")
    for name, change in changes.items():
        if "all" in change and EMBEDDING.search(name):
            config["vocab_size"] = change["all"].dims[0]
    if _unties(changes, settings):
        config["tie_word_embeddings"] = False
    words = adapter if (adapter / "tokenizer.json").is_file() else base
    with atomic(folder) as scratch:
        scratch.mkdir()
        beside = [file for pattern in _BESIDE for file in words.glob(pattern)]
        for file in (*beside, *base.glob("README.md"), *base.glob("generation_config.json")):
            shutil.copyfile(file, scratch / file.name)
        write_json(scratch / "config.json", config)


def _tensors(
    adapter: Path, base: dict[str, Tensor], changes: Changes, settings: dict[str, Any]
) -> dict[str, LazyTensor]:
    if _unties(changes, settings) and HEAD not in base and any(map(EMBEDDING.search, base)):
        base = base | {HEAD: _tied_head(base, changes, settings)}
    tensors = {name: LazyTensor(old.dims, old.type, old.copy) for name, old in base.items()}
    for name, change in changes.items():
        # Checkpoints of a bare base model lack the outermost prefix.
        stored = short if (short := name.partition(".")[2]) in base else name
        if not (old := change.get("all") or base.get(stored)):
            raise DistillError(f"{adapter} changes {name}, which its base lacks. {_WAY_OUT}")
        make = partial(_changed, adapter, name, old, change, settings)
        tensors[stored] = LazyTensor.of_floats(old.dims, old.type, make)
    return tensors


def _changed(
    adapter: Path, name: str, old: Tensor, change: dict[str, Tensor], settings: dict[str, Any]
) -> np.ndarray:
    if change.keys() == {"all"}:
        return old.floats()
    table = "embedding_" if "embedding_A" in change else ""
    a, b = (change[table + side].floats() for side in "AB")
    module = name.removesuffix(".weight")
    patterns = settings.get("alpha_pattern") or {}
    alphas = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(alphas, settings.get("lora_alpha", 8))
    delta = b @ a * (alpha / len(a) ** (0.5 if settings.get("use_rslora") else 1))
    if table or (settings.get("fan_in_fan_out") and module != "lm_head"):
        delta = delta.T
    if delta.shape != old.dims:
        raise DistillError(f"{adapter} does not fit its base at {name}. Check its {_CONFIG}.")
    return old.floats() + delta
