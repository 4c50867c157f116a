"""How much the teacher's predictions depend on each layer, head, neuron and direction."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.block import Block, head_of, load_block, load_outer, normalise
from distill.prune.trace import Trace

_GRADIENT_SHARE = 0.2  # of the text: a backward pass costs several times a forward one


@dataclass(frozen=True)
class Importance:
    """Fisher information: the expected rise in loss if a unit's output were fixed at its mean."""

    layers: Tensor  # [layers]
    heads: Tensor  # [layers, heads]
    neurons: Tensor  # [layers, ffn]


def measure(trace: Trace, done: Callable[[float], None]) -> Importance:
    """Runs backwards from the loss, recomputing one block at a time."""
    teacher, text, shape = trace.teacher, trace.text, trace.teacher.shape
    chunks = text.chunks[: math.ceil(_GRADIENT_SHARE * len(text.chunks))]
    gradients = _loss_gradients(trace, [rows for rows, _ in chunks])
    layers = torch.zeros(shape.layers)
    heads, neurons = torch.zeros(shape.layers, shape.heads), torch.zeros(shape.layers, shape.ffn)
    for layer in reversed(range(shape.layers)):
        block = Block(shape, load_block(teacher, layer, text.device))
        entering = trace.entering(layer)
        for index, (rows, attend) in enumerate(chunks):
            x = entering[rows].clone().requires_grad_()
            head_out = block.heads(x, attend)
            attended = x + block.o(head_out)
            neuron_out = block.neurons(x if shape.parallel else attended)
            y = attended + block.down(neuron_out)
            layers[layer] += _effect(y - x, gradients[index]).sum(1).square().sum().cpu()
            gradients[index], by_head, by_neuron = torch.autograd.grad(
                y, (x, head_out, neuron_out), gradients[index]
            )
            per_head = _effect(head_out, by_head).unflatten(1, (shape.heads, -1)).sum(2)
            heads[layer] += per_head.square().sum(0).cpu()
            neurons[layer] += _effect(neuron_out, by_neuron).square().sum(0).cpu()
        done(1 - layer / shape.layers)
    return Importance(layers / layers.sum(), heads, neurons)


def _effect(output: Tensor, gradient: Tensor) -> Tensor:
    return (output - output.mean(0)).detach() * gradient


def _loss_gradients(trace: Trace, spans: list[slice]) -> list[Tensor]:
    """At the final state, for tokens drawn from the teacher's own distribution."""
    outer, final = (
        load_outer(trace.teacher, trace.text.device),
        trace.entering(trace.teacher.shape.layers),
    )
    generator = torch.Generator(trace.text.device).manual_seed(0)

    def gradient(state: Tensor) -> Tensor:
        state = state.clone().requires_grad_()
        logits = normalise(state, trace.teacher.shape, outer, "norm") @ head_of(outer).T
        drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        return torch.autograd.grad(functional.cross_entropy(logits, drawn, reduction="sum"), state)[
            0
        ]

    return [torch.cat([gradient(part) for part in final[rows].split(256)]) for rows in spans]
