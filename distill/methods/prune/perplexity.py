"""Measures perplexity, with one block in memory at a time."""

import numpy as np
import torch
from torch.nn import functional

from distill.compute.block import Block, embed, load_block, load_embedding, load_head, normalise
from distill.formats.cache import Role, Sample
from distill.methods.prune.trace import chunks_of
from distill.models.weights import Weights


@torch.no_grad()
def perplexity(model: Weights, samples: list[Sample], device: torch.device) -> float:
    """Only the tokens in the teacher's answers count."""
    chunks = list(chunks_of(samples, model.shape, device))
    tables = load_embedding(model, device)
    states = [embed(tables, chunk.tokens, chunk.attend.positions) for chunk in chunks]
    del tables
    for layer in range(model.shape.layers):
        block = Block(model.shape, load_block(model, layer, device))
        states = [block(x, c.attend.at(layer)).output for x, c in zip(states, chunks, strict=True)]
        del block
    x = torch.cat(states)
    tokens = torch.cat([chunk.tokens for chunk in chunks])
    answered = np.concatenate([np.append(s["role"][:-1] == Role.ANSWER, False) for s in samples])
    rows = torch.from_numpy(np.flatnonzero(answered)).to(device)
    head = load_head(model, device)
    losses = [
        functional.cross_entropy(
            normalise(x[part], model.shape, head, "norm") @ head["head.weight"].T,
            tokens[part + 1],
            reduction="none",
        )
        for part in rows.split(256)
    ]
    return float(torch.cat(losses).mean().exp())
