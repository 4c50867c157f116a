"""Measures what each expert adds to the stream, and ranks them in several ways."""

from dataclasses import dataclass

import numpy as np

from distill.formats.gguf_file import GGUFFile
from distill.formats.samples import Sample
from distill.llamacpp.layers.bypass import Bypass
from distill.llamacpp.layers.experts import Kept, expert_count, expert_groups, expert_layers
from distill.llamacpp.layers.watching import Handler, Node
from distill.pruning.choosing.search import require_finite
from distill.pruning.texts import batches
from distill.util.errors import DistillError
from distill.util.progress import Advance
from distill.util.tokens import shared_prefix

# The last of these in a layer is gated. Llama 4 gates an expert's input, and the others its output.
_OUTPUTS = ("ffn_moe_down", "ffn_moe_weighted")


@dataclass(frozen=True)
class Usage:
    """Each is a sum over the tokens that were routed to an expert, as [layers, experts]."""

    tokens: np.ndarray
    sizes: np.ndarray  # of its gated output
    energies: np.ndarray  # the squares of those

    def scores(self, seed: int) -> dict[str, np.ndarray]:
        """REAP (arXiv 2510.13999) takes the mean size. The last two are baselines."""
        return {
            "REAP": self.sizes / np.maximum(self.tokens, 1),
            "energy": self.energies,
            "frequency": self.tokens,
            "random": np.random.default_rng(seed).random(self.tokens.shape),
        }


def usage_of(bypass: Bypass, samples: list[Sample], advance: Advance) -> Usage:
    model = bypass.model
    tally = _Tally(model.file)
    texts = batches(samples)
    for number, tokens in enumerate(texts):
        advance(number / len(texts), "measuring the experts")
        bypass.logits(tokens, (), None, tally)
        # A system prompt that opens every chat would otherwise count as often.
        tally.add(
            len(tokens), max((shared_prefix([tokens, t]) for t in texts[:number][-16:]), default=0)
        )
    require_finite(model.name, float(tally.sums.sum()))
    layers = [layer for layer in expert_layers(model.file) if layer < model.file.depth]
    if not tally.sums[0, layers].any(1).all():
        raise DistillError(
            f"llama.cpp does not show the experts of a {model.file.architecture} at work, so they "
            "can't be scored. Give --layers instead."
        )
    return Usage(*tally.sums)


def best_experts(file: GGUFFile, scores: np.ndarray, count: int) -> Kept:
    """Each group keeps as many. A multi-token head's layer is not measured, and keeps its first."""
    groups = expert_groups(file)
    ranked = (-scores).reshape(len(scores), groups, -1).argsort(kind="stable")
    ranked += np.arange(groups)[:, None] * ranked.shape[2]
    best = np.sort(ranked[:, :, : count // groups].reshape(len(scores), -1))
    return {layer: tuple(best[layer].tolist()) for layer in expert_layers(file)}


class _Tally:
    def __init__(self, file: GGUFFile) -> None:
        self.sums = np.zeros((3, file.setting("block_count"), expert_count(file)))
        self._chosen: dict[int | None, np.ndarray] = {}
        self._sizes: dict[int | None, np.ndarray] = {}

    def handler(self, node: Node) -> Handler | None:
        if node.kind == "ffn_moe_topk":
            return self._routed
        return self._computed if node.kind in _OUTPUTS else None

    def add(self, tokens: int, skipped: int) -> None:
        for layer, routed in self._chosen.items():
            start = skipped * len(routed) // tokens
            chosen, sizes = routed[start:], self._sizes.get(layer, 0 * routed)[start:]
            for sums, power in zip(self.sums[:, layer], range(3), strict=True):
                sums += np.bincount(chosen, sizes.astype(float) ** power, len(sums))

    def _routed(self, node: Node) -> None:
        self._chosen[node.layer] = node.read().ravel()

    def _computed(self, node: Node) -> None:
        outputs = node.read()
        self._sizes[node.layer] = np.sqrt(np.einsum("...i,...i", outputs, outputs)).ravel()
