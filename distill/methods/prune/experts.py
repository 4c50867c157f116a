"""Repairs a mixture of experts. Every expert stays, and is refitted on the tokens that it gets."""

from collections.abc import Callable

import torch
from torch import Tensor

from distill.compute.block import Tensors, expert_neurons, load_block, normalise
from distill.compute.experts import route
from distill.compute.fitting import ridge
from distill.compute.linear import exact_linear
from distill.methods.prune.selection import Selection
from distill.methods.prune.trace import Chunk, Trace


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
    batches = (
        (normed(c), normalise(trace.ffn_input(layer, c), shape, block, "ffn_norm"), c.weights)
        for c in trace.chunks
    )
    reading = ridge(batches, block["ffn_norm.weight"][:, None] * basis)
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
    # A token's experts share its error by their squared weights, which changes them least.
    shares = [r.weights.square() / r.summed(r.weights.square())[r.tokens] for r in routings]
    for expert, prior in enumerate(inherited):
        own = []
        for routing, neurons, share, error in zip(routings, rows, shares, errors, strict=True):
            parts = routing.tokens, neurons, share
            tokens, inputs, part = (x.split(routing.counts)[expert] for x in parts)
            if len(tokens):
                own.append((inputs, part[:, None] * error[0][tokens], error[1][tokens]))
        change = ridge(own, torch.zeros_like(prior)) if own else 0
        made[f"down_{expert}.weight"] = prior + change
    return outputs([made[f"down_{expert}.weight"] for expert in range(shape.experts)])
