"""Distils a DSpark draft."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import Tensors, normalise
from distill.compute.device import autocast, is_cpu, to_device
from distill.compute.fitting import logistic
from distill.formats.samples import Role, Sample
from distill.methods.dflash.blocks import Blocks, run_blocks
from distill.methods.dflash.layout import DSparkShape
from distill.models.weights import Weights
from distill.train.attention import attention_flops
from distill.train.batches import Batch
from distill.train.head import HeadLearner
from distill.train.learner import CHAIN, Guesses
from distill.train.optimiser import Muon, Optimiser, RelativeAdam, Together
from distill.train.stream import grouped

_ANCHORS = 0.5  # This share of the rows starts a block.
_GOES_ON = 0.65  # the chance that a block has another place, since later ones count for less
_TABLE_RATE = 10.0  # beside the matrices' 1
_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")
_CONFIDENCE_ROWS = 40_000


class DSparkLearner(HeadLearner):
    """It learns the blocks, a mixing before each head, and the common tokens' Markov rows."""

    shape: DSparkShape

    def __init__(self, weights: Weights, device: torch.device) -> None:
        super().__init__(weights, device)
        shape, tensors = self.shape, self.tensors
        if not is_cpu(device):
            self.batch_tokens = 8192
        self._fc = tensors["fc.weight"].to(self.dtype)
        # Its logits are then one product, as any other head's are.
        self._head = torch.cat([self._head, tensors["markov_head.weight"].to(self.dtype)], 1)
        names = (f"{layer}.{name}.weight" for layer in range(shape.layers) for name in _MATRICES)
        self.trained = {name: tensors[name] for name in names} | {
            "mixing": torch.eye(shape.hidden, device=device),
            "markov_mixing": torch.eye(shape.rank, device=device),
            # The last row is shared by the rare tokens.
            "markov_rows": torch.zeros(shape.draft_vocab + 1, shape.rank, device=device),
        }
        for weight in self.trained.values():
            weight.requires_grad_()

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        blocks = self._blocks(batch, rng, CHAIN)
        hidden = self._mixed(self._final_states(blocks))
        if rng:
            self.flops += self._flops(blocks)
            yield Guesses(hidden, blocks.rows)
            return
        for place in range(CHAIN):
            at = np.flatnonzero(blocks.places == place)
            yield Guesses(hidden.index_select(0, to_device(at, self.device)), blocks.rows[at])

    def optimiser(self) -> Optimiser:
        matrices = dict(self.trained)
        table = {"markov_rows": matrices.pop("markov_rows")}
        scales = {"markov_rows": torch.tensor(_TABLE_RATE, device=self.device)}
        return Together(Muon(matrices, self.dtype), RelativeAdam(table, scales))

    @torch.no_grad()
    def fit_confidence(self, held_out: list[Sample]) -> None:
        """It is fitted last, on other text than the draft learnt, where it is right too often.

        Its label is the overlap of the two distributions, which is the chance of acceptance.
        """
        inputs, overlaps = [], []
        rng = np.random.default_rng(0)
        for samples in grouped(held_out, self.batch_tokens):
            blocks = self._blocks(batch := Batch(samples, Role.ANSWER), rng, 0)
            states = self._final_states(blocks)
            columns = self.columns(batch.field("top")[blocks.rows], None)
            own = columns.logits(self._mixed(states)).softmax(1).gather(1, columns.top.clamp_min(0))
            teacher = to_device(batch.field("logprob")[blocks.rows], self.device).float().exp()
            overlaps.append((torch.minimum(own, teacher) * (columns.top >= 0)).sum(1))
            inputs.append(states)
            if sum(map(len, inputs)) > _CONFIDENCE_ROWS:
                break
        weight, bias = logistic(torch.cat(inputs), torch.cat(overlaps))
        self.tensors |= {"confidence.weight": weight, "confidence.bias": bias}

    def final_tensors(self) -> Tensors:
        return self.tensors | {
            "head.weight": self.tensors["head.weight"] @ self.trained["mixing"],
            "markov_embed.weight": self._markov(np.arange(self.shape.vocab)),
        }

    def _blocks(self, batch: Batch, rng: np.random.Generator | None, places: int) -> Blocks:
        """Without `rng`, every row that can starts a block of so many `places`."""
        anchors = np.flatnonzero(batch.has_loss & (batch.positions > 0))
        wanted = np.full(len(anchors), places)
        if rng:
            anchors = np.sort(rng.permutation(anchors)[: round(_ANCHORS * len(anchors)) + 1])
            wanted = rng.geometric(1 - _GOES_ON, len(anchors))
        reached = [batch.followed(anchors, place) for place in range(self.shape.places)]
        return Blocks(batch, anchors, np.minimum(np.cumprod(reached, 0).sum(0), wanted))

    def _final_states(self, blocks: Blocks) -> Tensor:
        """Gives each place's last state, beside the Markov row of the token before."""
        shape, device = self.shape, self.device
        tensors = self.tensors | {
            name: weight.to(self.dtype) for name, weight in self.trained.items() if "." in name
        }
        before = blocks.batch.field("token").astype(np.int64)[blocks.rows]
        given = to_device(np.where(blocks.places, shape.mask, before), device)
        x = tensors["embed.weight"].index_select(0, given)
        if len(x):
            fused = to_device(blocks.batch.field("features"), device).to(self.dtype) @ self._fc.T
            context = normalise(fused.float(), shape, tensors, "context_norm").to(self.dtype)
            with autocast(device, self.dtype):
                x = run_blocks(shape, tensors, blocks, x, context)
        return torch.cat([normalise(x, shape, tensors, "norm"), self._markov(before)], 1)

    def _markov(self, tokens: np.ndarray) -> Tensor:
        rows = to_device(self._columns[tokens] % len(self.trained["markov_rows"]), self.device)
        first = self.tensors["markov_embed.weight"].index_select(0, to_device(tokens, self.device))
        own = self.trained["markov_rows"].index_select(0, rows)
        return first @ self.trained["markov_mixing"].T + own

    def _mixed(self, states: Tensor) -> Tensor:
        last, markov = states.split([self.shape.hidden, self.shape.rank], 1)
        mixed = last.to(self.dtype) @ self.trained["mixing"].to(self.dtype).T
        return torch.cat([mixed, markov.to(self.dtype)], 1)

    def _flops(self, blocks: Blocks) -> float:
        shape, positions = self.shape, blocks.batch.positions
        width = shape.heads * shape.head_size
        context = 2 * self._fc.numel() + shape.layers * 8 * width * shape.hidden
        place = 6 * (shape.layers * shape.block_parameters + shape.hidden**2)
        attention = 3 * attention_flops(positions[blocks.rows], width)
        return context * len(positions) + place * len(blocks.rows) + attention
