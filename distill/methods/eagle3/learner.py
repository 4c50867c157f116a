"""Distils an EAGLE-3 head."""

from collections.abc import Iterator

import numpy as np
import torch

from distill.compute.block import Tensors, normalise
from distill.compute.device import autocast, is_cpu, to_device
from distill.methods.eagle3.layout import Eagle3Shape
from distill.methods.eagle3.unroll import Unroll
from distill.models.weights import Weights
from distill.train.attention import attention_flops
from distill.train.batches import Batch
from distill.train.head import HeadLearner
from distill.train.learner import Guesses

_STEP_WEIGHTS = (1, 0.7, 0.5)  # of a chain's guesses
_THINNING = 3  # each guess is trained at one in so many of the slots of the one before
_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")


class Eagle3Learner(HeadLearner):
    """It learns the block, and a mixing that is folded into the head. `fc` does better frozen."""

    shape: Eagle3Shape

    def __init__(self, weights: Weights, device: torch.device, target: Weights | None) -> None:
        super().__init__(weights, device, target)
        if not is_cpu(device):
            self.batch_tokens = 4096
        self.tensors = tensors = {n.removeprefix("0."): x for n, x in self.tensors.items()}
        # The features were normalised when they were cached.
        self._fc = (tensors["fc.weight"] * tensors.get("fc_norm.weight", 1)).to(self.dtype)
        # The norms' sizes go into the matrices, so that the rate suits any.
        gains = torch.stack([tensors[f"{x}_norm.weight"] for x in ("attn", "state")])
        self._sizes = gains.abs().mean(1).repeat_interleave(self.shape.hidden)
        self._gains = gains.flatten() / self._sizes
        for name in "qkv":
            tensors[f"{name}.weight"] *= self._sizes
        self.trained = {f"{name}.weight": tensors[f"{name}.weight"] for name in _MATRICES}
        self.start_training()

    def guesses(self, batch: Batch, rng: np.random.Generator | None) -> Iterator[Guesses]:
        shape, device = self.shape, self.device
        tensors = self.tensors | {n: weight.to(self.dtype) for n, weight in self.trained.items()}
        tensors["input_gains"] = self._gains
        tokens = batch.field("token").astype(np.int64)
        states = to_device(batch.field("features"), device).to(self.dtype) @ self._fc.T
        if not shape.norm_before_fc:
            states = states * to_device(batch.field("log_size"), device).float().exp()[:, None]
        unroll = Unroll(shape, tensors, batch)
        slots = np.arange(len(tokens))
        for ahead, weight in enumerate(_STEP_WEIGHTS, 1):
            # At a sample's end this is another's token, but no wanted slot sees it.
            given = to_device(tokens.take(slots + ahead, mode="clip"), device)
            wanted = np.flatnonzero(batch.followed(slots, ahead))
            with autocast(device, self.dtype):
                states = unroll.step(
                    tensors["embed.weight"].index_select(0, given), states, slots, wanted
                )
                hidden = self.mixed(normalise(states, shape, tensors, "norm"))
            read, slots = len(slots), slots[wanted]
            yield Guesses(hidden, slots + ahead, weight)
            kept = np.flatnonzero(batch.followed(slots, ahead + 1))
            if rng:
                self.flops += self._flops(ahead, read, batch.positions[slots])
                kept = kept[rng.integers(_THINNING) :: _THINNING]
            if not len(kept):
                return
            states, slots = states.index_select(0, to_device(kept, device)), slots[kept]

    def final_tensors(self) -> Tensors:
        tensors = super().final_tensors()
        tensors |= {f"{name}.weight": tensors[f"{name}.weight"] / self._sizes for name in "qkv"}
        return {name: tensors[name.removeprefix("0.")] for name in self.shape.tensors()}

    def _flops(self, ahead: int, read: int, guessed: np.ndarray) -> float:
        """So many slots were `read` for keys and values. Those at these positions `guessed`."""
        sizes = {name: weight.numel() for name, weight in self.trained.items()}
        q, k, v = (sizes.pop(f"{name}.weight") for name in "qkv")
        # The first step's input takes no gradient, and neither does any embedding.
        inputs = (4 if ahead == 1 else 5) * (q * len(guessed) + (k + v) * read)
        fc = 2 * self._fc.numel() * read * (ahead == 1)
        attention = 3 * attention_flops(guessed, self.shape.hidden)
        return fc + inputs + attention + 6 * sum(sizes.values()) * len(guessed)
