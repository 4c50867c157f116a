"""Merges a LoRA adapter with its base, once, into a transformers folder in the cache."""

from functools import partial
from pathlib import Path

from distill.families.family import Config
from distill.formats.gguf_file import Tensor
from distill.formats.gguf_writer import LazyTensor
from distill.formats.safetensors_file import EMBEDDING, HEAD, write_safetensors
from distill.models import hub
from distill.models.checkpoint import (
    GENERATION,
    copy_files,
    language_tensors,
    quantised_by,
    tokenizer_files,
)
from distill.models.fingerprint import model_fingerprint
from distill.models.licence import read_licence
from distill.models.lora import CONFIG, WAY_OUT, WEIGHTS, Lora
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, fingerprint, read_json, write_json
from distill.util.machine import require_disk
from distill.util.progress import note

FORMAT = 3


def is_adapter(folder: Path) -> bool:
    if not (folder / CONFIG).is_file():
        return False
    has_model = any(folder.glob("model*.safetensors"))
    if has_model and (folder / WEIGHTS).is_file():
        raise DistillError(
            f"{folder} holds both a model and an adapter, which may or may not be merged into it. "
            f"If it is, remove {CONFIG}. If not, move the adapter to a folder of its own."
        )
    return not has_model


def merged(adapter: Path, *, weights: bool) -> Path:
    lora = Lora(adapter)
    name = _base_name(lora)
    base = _fetch_base(lora, name)
    config = _merged_config(lora, read_json(base / "config.json"))
    beside = _files_beside(adapter, base)
    licence = read_licence(base, adapter)
    # A hub snapshot's path names its revision, and its weights may not be here yet.
    version = base.name if hub.hub_id(name) else model_fingerprint(base)
    own = fingerprint([adapter / CONFIG, adapter / WEIGHTS, *beside.values()])
    folder = cache_home() / f"merged-{FORMAT}" / digest(version, own, [*beside], repr(licence))
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            copy_files(beside, scratch)
            licence.write_files(scratch)
            licence.write_card(scratch)
            write_json(scratch / "config.json", config)
    if weights and not (folder / "model.safetensors").exists():
        stored = language_tensors(hub.fetch(name))
        tensors = _tensors(lora, stored, config.get("model_type") == "gpt2")
        note(f"Merging {adapter} with {name}, once, into {folder}")
        require_disk(sum(tensor.size for tensor in tensors.values()), folder)
        with atomic(folder / "model.safetensors") as scratch:
            write_safetensors(scratch, tensors)
    return folder


def _base_name(lora: Lora) -> str:
    name = str(lora.settings.get("base_model_name_or_path") or "")
    revision = lora.settings.get("revision")
    return f"{name}@{revision}" if revision and hub.hub_id(name) else name


def _fetch_base(lora: Lora, name: str) -> Path:
    """Fetches all but its weights."""
    settings = lora.folder / CONFIG
    try:
        base = hub.fetch(name, weights=False)
    except DistillError as error:
        raise DistillError(f"{settings} names a base that is missing: {error}") from None
    if not (base / "config.json").is_file() or is_adapter(base):
        raise DistillError(f"the base of {lora.folder}, {name}, is no whole model. {WAY_OUT}")
    if method := quantised_by(read_json(base / "config.json")):
        raise DistillError(
            f"the base of {lora.folder}, {name}, is quantised by {method}, which can't be read. "
            f"In {settings}, set base_model_name_or_path to the model that it is a copy of."
        )
    return base


def _files_beside(adapter: Path, base: Path) -> dict[str, Path]:
    """An adapter's own tokenizer replaces all of the base's, so that no older template wins."""
    own = tokenizer_files(adapter)
    inherited = tokenizer_files(base)
    own.pop(GENERATION, None)  # peft generates with the base's.
    if own.keys() & {"tokenizer.json", "tokenizer_config.json"}:
        inherited = {
            n: file for n, file in inherited.items() if n in ("tokenizer.json", GENERATION)
        }
    return inherited | own


def _unties(lora: Lora) -> bool:
    """In peft, a change to the embedding or to the head leaves the other as it was."""
    changes_embedding = any(map(EMBEDDING.search, lora.changes))
    return HEAD in lora.changes or (
        changes_embedding and not lora.settings.get("ensure_weight_tying")
    )


def _replaced(lora: Lora) -> dict[str, Tensor]:
    return {name: c.tensors["all"] for name, c in lora.changes.items() if "all" in c.tensors}


def _tied_head(lora: Lora, base: dict[str, Tensor]) -> Tensor:
    """A saved embedding replaces the shared weights, unless it is a copy in `modules_to_save`."""
    copies = tuple(lora.settings.get("modules_to_save") or ())
    saved = [
        (n, t) for n, t in _replaced(lora).items() if not lora.changes[n].module.endswith(copies)
    ]
    return next(table for name, table in (*saved, *base.items()) if EMBEDDING.search(name))


def _merged_config(lora: Lora, config: Config) -> Config:
    changed: Config = {}
    for name, table in _replaced(lora).items():
        if EMBEDDING.search(name):
            changed["vocab_size"] = table.dims[0]
    if _unties(lora):
        changed["tie_word_embeddings"] = False
    if "text_config" in config:
        changed["text_config"] = config["text_config"] | changed
    return config | changed


def _tensors(lora: Lora, base: dict[str, Tensor], is_gpt2: bool) -> dict[str, LazyTensor]:
    if _unties(lora) and HEAD not in base and any(map(EMBEDDING.search, base)):
        base = base | {HEAD: _tied_head(lora, base)}
    tensors = {name: LazyTensor(old.dims, old.type, old.copy) for name, old in base.items()}
    for name, change in lora.changes.items():
        # Checkpoints of a bare base model lack the outermost prefix.
        stored = short if (short := name.partition(".")[2]) in base else name
        if stored not in base:
            raise DistillError(f"{lora.folder} changes {name}, which its base lacks. {WAY_OUT}")
        old = change.tensors.get("all") or base[stored]
        # peft goes by the kind of layer, whatever `fan_in_fan_out` says.
        make = partial(lora.applied, name, old, is_gpt2 and name != HEAD)
        tensors[stored] = LazyTensor.of_floats(old.dims, old.type, make)
    return tensors
