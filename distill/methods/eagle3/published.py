"""Reads the folders of SpecForge and speculators, which leave some things to the target."""

from dataclasses import replace
from pathlib import Path

from distill.families import llama
from distill.families.family import Config, Family
from distill.families.shape import Shape
from distill.formats.safetensors_file import has_safetensors, map_shards
from distill.llamacpp.contexts.states import Outline
from distill.methods.eagle3.layout import FAMILY, HF_MODULES, Eagle3Shape
from distill.models.weights import head_config
from distill.util.errors import DistillError

_LAYERS = "eagle_aux_hidden_state_layer_ids"
_TABLES = {"embed_tokens.weight": "embed.weight", "lm_head.weight": "head.weight"}
_IGNORED = ("fc_norm", "norm_output")


def is_ours(folder: Path) -> bool:
    """Says whether it has the tensors and the tokenizer that a new head of ours has."""
    config = head_config(folder) or {}
    stated = ("norm_before_residual", "norm_before_fc", "target_hidden_size", _LAYERS)
    has_all = (folder / "tokenizer.json").exists() and {*_TABLES} <= {*(_names(folder) or _TABLES)}
    return has_all and all(map(config.get, stated)) and "transformer_layer_config" not in config


def _names(folder: Path) -> list[str]:
    return list(map_shards(folder)) if has_safetensors(folder) else []  # They may come later.


def _target_layers(config: Config, depth: int) -> tuple[int, ...]:
    """Gives the layers whose inputs it reads.

    SpecForge lists those whose outputs it reads, from 1 on. Others list inputs under the same key,
    so the first id tells the two apart, as in SGLang.
    """
    if nested := config.get("eagle_config", {}).get(_LAYERS):
        return tuple(layer + (nested[0] == 1) for layer in nested)
    return tuple(config.get(_LAYERS) or (2, depth // 2, depth - 3))


def published_family(folder: Path, target: Outline | None) -> Family:
    if not target:
        raise DistillError(f"{folder} is a head that depends on its target. Add --match TARGET.")
    names = _names(folder)
    block = "midlayer" if any(name.startswith("midlayer.") for name in names) else "layers.0"

    def read_config(config: Config) -> Shape:
        layers = _target_layers(config, target.depth)
        config = (
            config | config.get("eagle_config", {}) | config.get("transformer_layer_config", {})
        )
        if ignored := " and ".join(filter(config.get, _IGNORED)):
            raise DistillError(f"llama.cpp can't run a head with {ignored}. Use another draft.")
        shape = replace(llama.read_config(config), tied=False)
        if shape.layers != 1 or shape.biased:
            raise DistillError("llama.cpp runs only one block, without biases. Use another draft.")
        return Eagle3Shape(
            **vars(shape),
            target_hidden=config.get("target_hidden_size") or shape.hidden,
            target_layers=layers,
            draft_vocab=config["draft_vocab_size"] or shape.vocab,
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_before_fc=bool(config.get("norm_before_fc")),
            borrowed=tuple(ours for name, ours in _TABLES.items() if name not in names),
        )

    modules = [
        replace(stored, name=stored.name.replace("midlayer", block)) for stored in HF_MODULES
    ]
    return replace(FAMILY, read_config=read_config, hf_modules=lambda shape: modules)
