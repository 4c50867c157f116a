"""Repairs a mixture of experts. Every expert stays, and is refitted on the tokens that it gets."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from distill.compute.block import Tensors, expert_neurons, load_block, normalise
from distill.compute.experts import route
from distill.compute.fitting import Batch
from distill.compute.linear import exact_linear
from distill.pruning.choosing.selection import Selection
from distill.pruning.trace import Chunk, Trace


def repair_experts(
    trace: Trace,
    basis: Tensor,
    selection: Selection,
    stream: list[Tensor],
    normed: Callable[[Chunk], Tensor],
    made: Tensors,
) -> list[Tensor]:
    """Adds the router and the experts to `made`, and gives the student's stream after them."""
    shape = trace.teacher.shape
    ((layer, kept),) = selection.neurons.items()
    block = load_block(trace.teacher, layer, trace.device)

    # All that reads the stream shares one fit, from the student's input to the teacher's.
    def read(c: Chunk) -> Batch:
        return normed(c), normalise(trace.ffn_input(layer, c), shape, block, "ffn_norm"), c.weights

    narrowing = (len(basis) / basis.shape[1]) ** 0.5
    reading = trace.fit(read, narrowing * block["ffn_norm.weight"][:, None] * basis)
    router = made["router.weight"] = block["router.weight"] @ reading
    ups = []
    inherited = []
    for expert, neurons in enumerate(kept):
        names = f"gate_{expert}.weight", f"up_{expert}.weight"
        made |= {name: block.rows(name, neurons) @ reading for name in names}
        ups.append(exact_linear(torch.cat([made[name] for name in names]), None))
        inherited.append(basis.T @ block[f"down_{expert}.weight"][:, neurons])

    routings = [route(normed(chunk) @ router.T, shape.used_experts) for chunk in trace.chunks]
    rows = [expert_neurons(normed(c), routings[c.number], ups, shape) for c in trace.chunks]

    def outputs(downs: list[Tensor]) -> list[Tensor]:
        linears = [exact_linear(down, None) for down in downs]
        return [x + r.combine(linears, n) for x, r, n in zip(stream, routings, rows, strict=True)]

    errors = [
        chunk.steering(x, trace.entering(selection.span.stop, chunk), basis)
        for chunk, x in zip(trace.chunks, outputs(inherited), strict=True)
    ]
    shares = [routing.shares for routing in routings]

    def written(expert: int, chunk: Chunk) -> Batch:
        routing = routings[chunk.number]
        error, weights = errors[chunk.number]
        parts = routing.tokens, rows[chunk.number], shares[chunk.number]
        tokens, inputs, share = (part.split(routing.counts)[expert] for part in parts)
        return inputs, share[:, None] * error[tokens], weights[tokens]

    for expert, prior in enumerate(inherited):
        change = trace.fit(partial(written, expert), torch.zeros_like(prior))
        made[f"down_{expert}.weight"] = prior + change
    return outputs([made[f"down_{expert}.weight"] for expert in range(shape.experts)])
