"""Distils a transformers model."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from distill.compute import distributed
from distill.compute.device import autocast, is_cpu, to_device
from distill.compute.hooked import attend_with, load_hooked
from distill.formats.samples import Sample
from distill.train import sharding
from distill.train.attention import attend_within, attention_flops
from distill.train.batches import Batch
from distill.train.checkpoint import save_student
from distill.train.learner import Guesses, Learner
from distill.train.loss import Columns, all_columns, clip_by_token, sampled_columns
from distill.train.optimiser import RelativeAdam, rising_shares, step_scale

_TILE = 32  # tokens; matrix kernels are faster on whole tiles, and are compiled for each size
_LARGE = 10**9  # parameters, beyond which activations are recomputed and not kept
_MOST_KEPT = 2048  # tokens in a batch, beyond which they are too


class ModelLearner(Learner):
    """The embedding and the head stay frozen: a short run never sees most of their rows."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        frozen_layers: int = 0,
        shares: Sequence[float] = (),
    ) -> None:
        """`shares` gives each layer its part of the rate, and freezes those that get none."""
        super().__init__(device)
        self.model = model = load_hooked(folder, dtype=torch.float32)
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
        self.context = model.config.max_position_embeddings
        # The weights are mapped from their file, and a worker reads only its own rows of them.
        biases = {name: p.detach() for name, p in _trained(model).items() if name.endswith("bias")}
        self._work = _work(model)
        self._is_large = distributed.world_size() > 1 or model.num_parameters() > _LARGE
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # or the frozen layers would be run backward too
        if distributed.world_size() > 1:
            sharding.shard(model.base_model, device)
        self._weights = _trained(model.to(device))
        self.head: Tensor = model.get_output_embeddings().weight
        self.trained = {name: sharding.own_part(p) for name, p in self._weights.items()}
        self.sharded = {name for name, p in self._weights.items() if sharding.is_sharded(p)}
        self._scales = {
            name: step_scale(name, weight.detach(), shares, biases.get(name))
            for name, weight in self.trained.items()
        }

    @property
    def final_gain(self) -> Tensor:
        """Gives the weight of the norm that the head reads."""
        norms = (name for name in self.trained if not re.search(r"\.\d+\.|bias$", name))
        return self.trained[next(norms)]

    def learn(self, samples: list[Sample], rng: np.random.Generator, share: float = 1) -> Tensor:
        loss = super().learn(samples, rng, share)
        for name in self.sharded:  # FSDP leaves the workers' mean on its view of the weight.
            weight = self._weights[name]
            part = self.trained[name]
            assert weight.grad is not None
            new = sharding.own_part(weight.grad)
            weight.grad = None
            part.grad = new if part.grad is None else part.grad.add_(new)
        return loss

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        """It reads its own guesses as it reads the text, so every place is like the first."""
        filler = -len(batch.positions) % _TILE
        tokens, positions = (
            to_device(np.pad(own.astype(np.int64), (0, filler))[None], self.device)
            for own in (batch.field("token"), batch.positions)
        )
        is_long = tokens.numel() > max(_MOST_KEPT, 1.5 * self.batch_tokens)
        sharding.recompute_activations(self.model, self._is_large or is_long)
        lengths = batch.lengths + [filler] * bool(filler)
        attend_with(self.model, lambda _, q, k, v, window: attend_within(q, k, v, lengths, window))
        with autocast(self.device, self.dtype):
            output = self.model.base_model(tokens, position_ids=positions, use_cache=False)
        if rng:
            weights, attention = self._work
            self.flops += weights * len(batch.positions) + attention_flops(
                batch.positions, attention
            )
        rows = np.flatnonzero(batch.has_loss)
        hidden = output.last_hidden_state.squeeze(0).index_select(0, to_device(rows, self.device))
        yield Guesses(hidden / getattr(self.model.config, "logits_scaling", 1), rows)

    def columns(self, top: np.ndarray, rng: np.random.Generator | None) -> Columns:
        return (
            sampled_columns(self.head, top, rng, self.dtype) if rng else all_columns(self.head, top)
        )

    def optimiser(self) -> RelativeAdam:
        return RelativeAdam(self.trained, self._scales)

    def save(self, folder: Path) -> None:
        gathered = ((name, sharding.whole(p.detach())) for name, p in self._weights.items())
        kept = {name: weight.cpu() for name, weight in gathered if not distributed.rank()}
        if not distributed.rank():
            # transformers may stack experts that a checkpoint keeps apart.
            save_student(self._source, folder, revert_weight_conversion(self.model, kept))


def _work(model: Any) -> tuple[float, int]:
    """Gives the FLOPs for a token in its matrices, and the width of all its passes of attention."""
    config = model.config
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 1)
    used = getattr(config, "num_experts_per_tok", 1) / experts
    width = config.num_attention_heads * (getattr(config, "head_dim", None) or 0)
    flops, passes, backward = 0.0, 0, False
    for block in sharding.blocks_of(model):
        trains = any(weight.requires_grad for weight in block.parameters())
        backward = backward or trains
        weights = sum(w.numel() * (used if w.dim() > 2 else 1) for w in block.parameters())
        flops += 2 * weights * (1 + backward + trains)
        passes += 1 + 2 * backward
    return flops, passes * (width or config.hidden_size)


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
