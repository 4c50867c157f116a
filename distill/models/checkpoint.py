"""Says what is in a transformers folder, whichever of its layouts it was saved in."""

import re
import shutil
from pathlib import Path

import numpy as np

from distill.families.family import Config
from distill.formats.gguf_file import Tensor
from distill.formats.safetensors_file import map_shards

GENERATION = "generation_config.json"
# Between them, these say how text becomes tokens, and where an answer ends.
TOKENIZER_PATTERNS = (
    *("tokenizer*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", GENERATION),
)

_PACKED = re.compile(r"(.+\.mlp\.experts)\.(\w+)_proj")
_GATE_AND_UP = "shared_mlp.input_linear"
_GRANITE = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    "shared_mlp.output_linear": "mlp.down_proj",
}


def tokenizer_files(folder: Path) -> dict[str, Path]:
    """Gives them by their names within the folder."""
    found = (file for pattern in TOKENIZER_PATTERNS for file in sorted(folder.glob(pattern)))
    return {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)


def quantised_by(config: Config) -> str | None:
    """Names the method, if the weights are quantised for another runtime."""
    if not (how := config.get("quantization_config") or config.get("quantization")):
        return None
    method = how.get("quant_method") if isinstance(how, dict) else None
    return str(method or "an unnamed method")


def language_tensors(folder: Path) -> dict[str, Tensor]:
    """Maps the language model's tensors, under the names that the families use."""
    tensors: dict[str, Tensor] = {}
    for saved, tensor in map_shards(folder).items():
        if not sees(saved):
            tensors |= _unpacked(usual_name(saved), tensor)
    return tensors


def sees(name: str) -> bool:
    """Says whether a tensor belongs to the part of a model that reads pictures."""
    return bool(re.search(r"\b(vision_tower|multi_modal_projector)\.", name))


def usual_name(name: str) -> str:
    for newer, usual in _GRANITE.items():
        name = name.replace(newer, usual)
    return name.replace("language_model.", "")


def _unpacked(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Granite 4 has its gate above its up matrix. So may Qwen3's experts, all in one tensor."""
    if _GATE_AND_UP in name and len(tensor.dims) == 2:
        halves = zip(("gate", "up"), np.split(tensor.data, 2), strict=True)
        dims = tensor.dims[0] // 2, tensor.dims[1]
        return {
            name.replace(_GATE_AND_UP, f"mlp.{part}_proj"): Tensor(
                dims, tensor.type, data, tensor.mapping
            )
            for part, data in halves
        }
    if not (match := _PACKED.fullmatch(name)) or len(tensor.dims) != 3:
        return {name: tensor}
    parts = match[2].split("_")
    experts, rows, columns = tensor.dims
    rows //= len(parts)
    return {
        f"{match[1]}.{expert}.{part}_proj.weight": Tensor(
            (rows, columns), tensor.type, tensor.data[expert, n * rows :][:rows], tensor.mapping
        )
        for expert in range(experts)
        for n, part in enumerate(parts)
    }
