"""A transformers model, set up for distillation."""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from distill.compute.device import compute_dtype
from distill.files import atomic
from distill.train.batches import Batch

_WEIGHTS = "model.safetensors"


class Student:
    """The embedding and the head stay frozen: a short run never sees most of their rows."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        logging.disable_progress_bar()
        model: nn.Module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model, self.device, self.dtype = model.to(device), device, compute_dtype(device)
        self._source = folder
        self.head: Tensor = model.get_output_embeddings().weight  # type: ignore[operator]
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
            elif isinstance(module, nn.Linear | Conv1D):
                module.register_forward_hook(_clip_gradient_by_token)
        self.head.requires_grad_(False)
        self.trained: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad
        }
        self.layers: int = model.config.num_hidden_layers  # type: ignore[union-attr,assignment]
        self.context: int = model.config.max_position_embeddings  # type: ignore[union-attr,assignment]

    def hidden(self, batch: Batch) -> Tensor:
        """[taught positions, width], as the head reads them."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            output = self.model.base_model(batch.tokens, use_cache=False)  # type: ignore[operator]
        hidden: Tensor = output.last_hidden_state[batch.taught].float()
        return hidden

    def save(self, folder: Path) -> None:
        """A copy of the folder that it came from, with the trained weights."""
        with atomic(folder) as scratch:
            shutil.copytree(self._source, scratch, ignore=shutil.ignore_patterns(_WEIGHTS))
            with safe_open(self._source / _WEIGHTS, "pt") as original:
                names = original.keys()
            state = self.model.state_dict()
            save_file(
                {name: state[name].cpu() for name in names}, scratch / _WEIGHTS, {"format": "pt"}
            )


def _clip_gradient_by_token(module: nn.Module, inputs: object, output: Tensor) -> None:
    """Every token attends to the first, whose gradient would be hundreds of times any other's."""

    def clip(gradient: Tensor) -> Tensor:
        norms = gradient.norm(dim=-1, keepdim=True, dtype=torch.float32)
        flat = norms.flatten()
        limit = 1.5 * flat.where(flat > 0, torch.nan).nanquantile(0.9).nan_to_num()
        return gradient * (limit / norms.clamp_min(1e-30)).clamp_max(1).to(gradient.dtype)

    if output.requires_grad:
        output.register_hook(clip)
