"""A transformers model, set up for distillation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from distill.cache import Role, Sample
from distill.compute.device import compute_dtype
from distill.train.batches import Batch
from distill.train.checkpoint import save_student
from distill.train.loss import Loss, loss_and_gradient, sampled_columns
from distill.train.optimiser import RelativeAdam


class Student:
    """The embedding and the head stay frozen: a short run never sees most of their rows."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        logging.disable_progress_bar()
        model: nn.Module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model, self.device, self.dtype = model.to(device), device, compute_dtype(device)
        self._source, self.batch_tokens = folder, 700 if device.type == "cpu" else 4096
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

    def optimiser(self) -> RelativeAdam:
        return RelativeAdam(self.trained, self.layers)

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        batch = Batch.of(samples, self.device)
        hidden, columns = self.hidden(batch), sampled_columns(self.head, batch.top, rng)
        value, gradient = loss_and_gradient(loss, hidden, columns, batch.logprob, self.dtype)
        hidden.backward(gradient)
        weights = sum(weight.numel() for weight in self.trained.values())
        return value, 6 * weights * sum(map(len, samples)) + 4 * columns.head.numel() * len(hidden)

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        batch = Batch.of(samples, self.device, Role.ANSWER)
        parts = (x.split(128) for x in (self.hidden(batch), batch.top, batch.logprob))
        for hidden, top, logprob in zip(*parts, strict=True):
            yield hidden @ self.head.T, top, logprob

    def save(self, folder: Path) -> None:
        save_student(self._source, folder, self.model.state_dict())


def _clip_gradient_by_token(module: nn.Module, inputs: object, output: Tensor) -> None:
    """Every token attends to the first, whose gradient would be hundreds of times any other's."""

    def clip(gradient: Tensor) -> Tensor:
        norms = gradient.norm(dim=-1, keepdim=True, dtype=torch.float32)
        flat = norms.flatten()
        limit = 1.5 * flat.where(flat > 0, torch.nan).nanquantile(0.9).nan_to_num()
        return gradient * (limit / norms.clamp_min(1e-30)).clamp_max(1).to(gradient.dtype)

    if output.requires_grad:
        output.register_hook(clip)
