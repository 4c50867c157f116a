"""Distils a transformers model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from distill.compute import distributed
from distill.compute.device import autocast, compute_dtype, is_cpu
from distill.formats.cache import Role, Sample
from distill.train import sharding
from distill.train.batches import Batch
from distill.train.checkpoint import save_student
from distill.train.loss import Loss, clip_by_token, loss_and_gradient, sampled_columns
from distill.train.optimiser import RelativeAdam, rising_shares, step_scale

_TILE = 32  # tokens; matrix kernels are faster on whole tiles, and are compiled for each size
_LARGE = 10**9  # parameters, beyond which activations are recomputed and not kept


class ModelLearner:
    """The embedding and the head stay frozen: a short run never sees most of their rows."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        frozen_layers: int = 0,
        shares: Sequence[float] = (),
    ) -> None:
        """`shares` gives each layer its part of the rate, and freezes those that get none."""
        logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model
        self.device = device
        self.dtype = compute_dtype(device)
        self._source = folder
        self.batch_tokens = 700 if is_cpu(device) else 4096
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)
            elif isinstance(module, nn.Linear | Conv1D):
                module.register_forward_hook(lambda _, inputs, output: clip_by_token(output))
        model.get_output_embeddings().requires_grad_(False)
        shares = shares or rising_shares(model.config.num_hidden_layers)
        for layer, block in enumerate(sharding.blocks_of(model)):
            block.requires_grad_(layer >= frozen_layers and shares[layer] > 0)
        self.context: int = model.config.max_position_embeddings
        scales = {name: step_scale(name, p.detach(), shares) for name, p in _trained(model).items()}
        if distributed.world_size() > 1 or model.num_parameters() > _LARGE:
            sharding.recompute_activations(model)
        if distributed.world_size() > 1:
            sharding.shard(model.base_model, device)
        self._weights = _trained(model.to(device))
        self.head: Tensor = model.get_output_embeddings().weight
        self.trained = {name: sharding.own_part(p) for name, p in self._weights.items()}
        self.sharded = {name for name, p in self._weights.items() if sharding.is_sharded(p)}
        self._scales = {
            name: (scale[distributed.own_rows(len(scale))] if name in self.sharded else scale).to(
                device
            )
            for name, scale in scales.items()
        }

    def hidden(self, batch: Batch) -> Tensor:
        """Gives what the head reads at the positions that take a loss, as [positions, width]."""
        with autocast(self.device, self.dtype):
            output = self.model.base_model(batch.tokens, use_cache=False)
        hidden: Tensor = output.last_hidden_state[batch.has_loss].float()
        return hidden

    def optimiser(self) -> RelativeAdam:
        return RelativeAdam(self.trained, self._scales)

    def learn(
        self, samples: list[Sample], loss: Loss, rng: np.random.Generator
    ) -> tuple[float, float]:
        length = min(-(-max(map(len, samples)) // _TILE) * _TILE, self.context)
        batch = Batch.of(samples, self.device, positions=np.arange(length))
        hidden = self.hidden(batch)
        columns = sampled_columns(self.head, batch.top, rng)
        value, gradient = loss_and_gradient(loss, hidden, columns, batch.logprob, self.dtype)
        hidden.backward(gradient)
        for name in self.sharded:  # FSDP leaves the workers' mean on its view of the weight.
            weight = self._weights[name]
            part = self.trained[name]
            assert weight.grad is not None
            new = sharding.own_part(weight.grad)
            weight.grad = None
            part.grad = new if part.grad is None else part.grad.add_(new)
        weights = sum(weight.numel() for weight in self._weights.values())
        return value, 6 * weights * sum(map(len, samples)) + 4 * columns.head.numel() * len(hidden)

    def predictions(self, samples: list[Sample]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        batch = Batch.of(samples, self.device, Role.ANSWER)
        parts = (x.split(128) for x in (self.hidden(batch), batch.top, batch.logprob))
        for hidden, top, logprob in zip(*parts, strict=True):
            yield hidden @ self.head.T, top, logprob

    def save(self, folder: Path) -> None:
        gathered = ((name, sharding.whole(p.detach())) for name, p in self._weights.items())
        kept = {name: weight.cpu() for name, weight in gathered if not distributed.rank()}
        if not distributed.rank():
            # transformers may stack experts that a checkpoint keeps apart.
            save_student(self._source, folder, revert_weight_conversion(self.model, kept))


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
