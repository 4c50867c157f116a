"""Measures how much the teacher's predictions depend on each layer, head and neuron."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.block import Attend, Block, load_block, load_head, normalise
from distill.compute.linear import differentiable_linear
from distill.pruning.choosing.search import require_finite
from distill.pruning.trace import Chunk, Trace

_GRADIENT_SHARE = 0.2  # of the text: a backward pass costs several times a forward one


@dataclass(frozen=True)
class Importance:
    """Fisher information is the expected rise in loss if a unit's output were fixed at its mean."""

    layers: Tensor  # [layers]
    heads: Tensor  # [layers, heads]
    neurons: Tensor  # [layers, ffn], or [layers, experts, ffn]


def measure(trace: Trace, done: Callable[[float], None]) -> Importance:
    """Runs backwards from the loss, recomputing one block at a time."""
    shape = trace.teacher.shape
    chunks = trace.fitting
    chunks = chunks[: math.ceil(_GRADIENT_SHARE * len(chunks))]
    gradients = _loss_gradients(trace, chunks)
    layers = torch.zeros(shape.layers)
    heads = torch.zeros(shape.layers, shape.heads)
    neurons = torch.zeros(shape.layers, *filter(None, (shape.experts, shape.ffn)))
    for layer in reversed(range(shape.layers)):
        block = Block(shape, load_block(trace.teacher, layer, trace.device), differentiable_linear)
        for index, chunk in enumerate(chunks):
            x = trace.entering(layer, chunk)
            attend = chunk.attend.at(layer)
            gradients[index], *effects = _backwards(block, x, attend, gradients[index])
            for total, effect in zip((layers, heads, neurons), effects, strict=True):
                total[layer] += effect.cpu()
        del block  # before the next is read
        done(1 - layer / shape.layers)
    return Importance(layers / (layers.sum() or 1), heads, neurons)


def _backwards(block: Block, x: Tensor, attend: Attend, gradient: Tensor) -> tuple[Tensor, ...]:
    """Gives the gradient at `x`, then the squared effects of the block, its heads and neurons."""
    heads, _, neurons, y, routing = block(x.requires_grad_(), attend)
    by_input, by_head, by_neuron = torch.autograd.grad(y, (x, heads, neurons), gradient)
    per_head = _effect(heads, by_head).unflatten(1, (block.shape.heads, -1)).sum(2)
    whole = _effect(y - x, gradient).sum(1)
    squares = _effect(neurons, by_neuron).square()
    if routing:
        per_neuron = torch.stack([rows.sum(0) for rows in squares.split(routing.counts)])
    else:
        per_neuron = squares.sum(0)
    return by_input, whole.square().sum(0), per_head.square().sum(0), per_neuron


def _effect(output: Tensor, gradient: Tensor) -> Tensor:
    return (output - output.mean(0)).detach() * gradient


def _loss_gradients(trace: Trace, chunks: list[Chunk]) -> list[Tensor]:
    """Gives gradients at the final state, for tokens drawn from the teacher's distribution."""
    shape = trace.teacher.shape
    tensors = load_head(trace.teacher, trace.device)
    generator = torch.Generator(trace.device).manual_seed(0)

    def gradient(state: Tensor) -> Tensor:
        state = state.clone().requires_grad_()
        logits = normalise(state, shape, tensors, "norm") @ tensors["head.weight"].T
        require_finite(trace.teacher.name, float(logits.detach().sum()))
        drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        loss = functional.cross_entropy(logits, drawn, reduction="sum")
        return torch.autograd.grad(loss, state)[0]

    finals = (trace.entering(shape.layers, chunk) for chunk in chunks)
    return [torch.cat([gradient(part) for part in final.split(256)]) for final in finals]
