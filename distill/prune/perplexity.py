"""Perplexity, with one block in memory at a time."""

import numpy as np
import torch
from torch.nn import functional

from distill.cache import Role, Sample
from distill.compute.block import Block, embed, head_of, load_block, load_outer, normalise
from distill.prune.trace import Text
from distill.weights import Weights


@torch.no_grad()
def perplexity(model: Weights, samples: list[Sample], device: torch.device) -> float:
    """Of the tokens in the teacher's answers."""
    text, outer = Text(samples, model, device), load_outer(model, device)
    x = embed(outer, text.tokens, text.positions)
    for layer in range(model.shape.layers):
        x = text.map(Block(model.shape, load_block(model, layer, device)), x)
    answered = np.concatenate([np.append(s["role"][:-1] == Role.ANSWER, False) for s in samples])
    rows = torch.from_numpy(np.flatnonzero(answered)).to(device)
    losses = [
        functional.cross_entropy(
            normalise(x[part], model.shape, outer, "norm") @ head_of(outer).T,
            text.tokens[part + 1],
            reduction="none",
        )
        for part in rows.split(256)
    ]
    return float(torch.cat(losses).mean().exp())
