"""Distils a block draft."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import Tensors, normalise
from distill.compute.device import autocast, is_cpu, to_device
from distill.compute.fitting import logistic
from distill.formats.samples import Role, Sample
from distill.methods.dflash.blocks import Blocks, run_blocks
from distill.methods.dflash.layout import BlockShape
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


class BlockLearner(HeadLearner):
    """It learns the blocks, a mixing before each head, and the common tokens' Markov rows.

    DFlash 2's convolutions and its selector stay as they are.
    """

    shape: BlockShape

    def __init__(self, weights: Weights, device: torch.device, target: Weights | None) -> None:
        super().__init__(weights, device, target)
        shape, tensors = self.shape, self.tensors
        if not is_cpu(device):
            self.batch_tokens = 8192
        self._fc = tensors["fc.weight"].to(self.dtype)
        names = (f"{layer}.{name}.weight" for layer in range(shape.layers) for name in _MATRICES)
        self.trained = {name: tensors[name] for name in names}
        if shape.rank:
            # Its logits are then one product, as any other head's are.
            self._head = torch.cat([self._head, tensors["markov_head.weight"].to(self.dtype)], 1)
            self.trained["markov_mixing"] = torch.eye(shape.rank, device=device)
            # The last row is shared by the rare tokens.
            self.trained["markov_rows"] = torch.zeros(
                len(self._head) + 1, shape.rank, device=device
            )
        self.start_training()

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        blocks = self._blocks(batch, rng, CHAIN)
        hidden = self._mixed(self._final_states(blocks))
        if rng:
            self.flops += self._flops(blocks)
            yield Guesses(hidden, blocks.rows)
            return
        for place in range(CHAIN):
            at = np.flatnonzero(blocks.places[blocks.guessing] == blocks.unread + place)
            yield Guesses(hidden.index_select(0, to_device(at, self.device)), blocks.rows[at])

    def optimiser(self) -> Optimiser:
        matrices = dict(self.trained)
        if not self.shape.rank:
            return Muon(matrices, self.dtype)
        table = {"markov_rows": matrices.pop("markov_rows")}
        size = self.tensors["markov_embed.weight"].std() if self.is_tuned else 1
        scales = {"markov_rows": torch.as_tensor(_TABLE_RATE * size, device=self.device)}
        return Together(Muon(matrices, self.dtype), RelativeAdam(table, scales))

    @torch.no_grad()
    def finish(self, held_out: list[Sample]) -> None:
        """A confidence head is fitted last, on other text than the draft learnt.

        Its label is the overlap of the two distributions, which is the chance of acceptance.
        """
        if not self.shape.has_confidence:
            return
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
        tensors = super().final_tensors()
        if self.shape.rank:
            tensors["markov_embed.weight"] = self._markov(np.arange(self.shape.vocab))
        return tensors

    def _blocks(self, batch: Batch, rng: np.random.Generator | None, guesses: int) -> Blocks:
        """Without `rng`, every row that can starts a block of so many `guesses`."""
        anchors = np.flatnonzero(batch.has_loss & (batch.positions > 0))
        wanted = np.full(len(anchors), guesses)
        if rng:
            anchors = np.sort(rng.permutation(anchors)[: round(_ANCHORS * len(anchors)) + 1])
            wanted = rng.geometric(1 - _GOES_ON, len(anchors))
        unread = int(not self.shape.from_anchor)
        reached = [batch.followed(anchors, place) for place in range(self.shape.places - unread)]
        lengths = np.minimum(np.cumprod(reached, 0).sum(0), wanted)
        return Blocks(batch, anchors, lengths + unread, unread)

    def _final_states(self, blocks: Blocks) -> Tensor:
        """Gives each guess's last state, beside any Markov row of the token before."""
        shape, device = self.shape, self.device
        tensors = self.tensors | {
            name: weight.to(self.dtype) for name, weight in self.trained.items() if "." in name
        }
        tokens = blocks.batch.field("token").astype(np.int64)
        given = to_device(np.where(blocks.places, shape.mask, tokens[blocks.anchor_rows]), device)
        x = tensors["embed.weight"].index_select(0, given)
        if len(x):
            fused = to_device(blocks.batch.field("features"), device).to(self.dtype) @ self._fc.T
            context = normalise(fused.float(), shape, tensors, "context_norm").to(self.dtype)
            with autocast(device, self.dtype):
                x = run_blocks(shape, tensors, blocks, x, context)
        x = normalise(x.index_select(0, to_device(blocks.guessing, device)), shape, tensors, "norm")
        return torch.cat([x, self._markov(tokens[blocks.rows])], 1) if shape.rank else x

    def _markov(self, tokens: np.ndarray) -> Tensor:
        rows = to_device(self._columns[tokens] % len(self.trained["markov_rows"]), self.device)
        first = self.tensors["markov_embed.weight"].index_select(0, to_device(tokens, self.device))
        own = self.trained["markov_rows"].index_select(0, rows)
        return first @ self.trained["markov_mixing"].T + own

    def _mixed(self, states: Tensor) -> Tensor:
        last, markov = states.split([self.shape.hidden, self.shape.rank], 1)
        return torch.cat([self.mixed(last), markov.to(self.dtype)], 1)

    def _flops(self, blocks: Blocks) -> float:
        shape, positions = self.shape, blocks.batch.positions
        width = shape.heads * shape.head_size
        context = 2 * self._fc.numel() + shape.layers * 8 * width * shape.hidden
        place = 6 * (shape.layers * shape.block_parameters + shape.hidden**2)
        attention = 3 * attention_flops(positions[blocks.rows], width)
        return context * len(positions) + place * len(blocks.rows) + attention
