"""Reads a block draft's folder as llama.cpp's converter does. Its tensors say what it has."""

import re
from dataclasses import replace
from pathlib import Path

from distill.families.family import Config, Family, Stored
from distill.families.shape import Shape
from distill.formats.safetensors_file import has_safetensors, map_shards
from distill.llamacpp.contexts.states import Outline
from distill.methods.dflash.layout import FAMILY, OURS, SECTIONS, BlockShape, read_config
from distill.util.errors import DistillError, Unsupported

_TABLES = {"embed_tokens.weight": "embed.weight", "lm_head.weight": "head.weight"}
_OTHER_BLOCKS = re.compile("Deepseek|Gemma|MiniMax|Mistral")
_SEVERAL_POSITIONS = ("qwen2vl", "qwen3vl", "qwen35")  # These targets have M-RoPE.


def folder_family(folder: Path, target: Outline | None) -> Family:
    stored = map_shards(folder) if has_safetensors(folder) else {}  # They may come later.
    tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items()}

    def read(config: Config) -> Shape:
        _require_plain(folder, config)
        shape = read_config(_as_deepspecs(config))
        assert isinstance(shape, BlockShape)
        borrowed = {ours for name, ours in _TABLES.items() if tensors and name not in tensors}
        borrowed |= set() if config.get("has_embed_tokens", True) else {"embed.weight"}
        if borrowed and not target:
            raise DistillError("it depends on its target. Add --match TARGET.")
        markov = tensors.get("markov_head.markov_w1.weight")
        return replace(
            shape,
            borrowed=tuple(sorted(borrowed)),
            rank=markov.dims[1] if markov else 0,
            has_confidence="confidence_head.proj.weight" in tensors,
            from_anchor=bool(markov) and shape.from_anchor,
            settings=_from_target(shape, target, config) | shape.settings,
        )

    def named(module: Stored) -> Stored:
        name = f"model.{module.name}"
        is_prefixed = any(own.startswith(name.format(0)) for own in stored)
        return replace(module, name=name) if is_prefixed else module

    return replace(
        FAMILY, read_config=read, hf_modules=lambda shape: [*map(named, FAMILY.hf_modules(shape))]
    )


def _as_deepspecs(config: Config) -> Config:
    """speculators nests the block, lists the layers' inputs, and takes no guess at the anchor."""
    if not config.keys() & {"transformer_layer_config", "aux_hidden_state_layer_ids"}:
        return config
    config = {"sample_from_anchor": False} | config | config.get("transformer_layer_config", {})
    inputs = config.get("aux_hidden_state_layer_ids", [])
    return {"target_layer_ids": [layer - 1 for layer in inputs]} | config


def _from_target(shape: BlockShape, target: Outline | None, config: Config) -> Config:
    """A config of ours states any scale."""
    settings: Config = {}
    if target and target.architecture.startswith("gemma") and OURS not in config:
        settings["embedding_scale"] = target.width**0.5
    if target and target.architecture.startswith(_SEVERAL_POSITIONS):
        settings[SECTIONS] = [shape.head_size // 2, 0, 0, 0]
    return settings


def _require_plain(folder: Path, config: Config) -> None:
    obstacles = {
        "its kind of block": _OTHER_BLOCKS.search(str(config.get("architectures"))),
        "its kind of Markov head": config.get("markov_head_type", "vanilla") != "vanilla",
        "its interleaved RoPE": not config.get("rope_is_neox_style", True),
        "mask_embedding.pt, which is pickled": (folder / "mask_embedding.pt").exists(),
    }
    if found := [name for name, is_there in obstacles.items() if is_there]:
        raise Unsupported(f"we can't read {found[0]}.")
