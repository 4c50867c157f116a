"""An EAGLE-3 head starts as the best linear guess, laid out for training to refine.

Most attention heads look at their own position, which is the only way in for the next token. The
last one copies: it finds where the text was in a like state, and puts forward what followed.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.compute.block import Tensors
from distill.compute.fitting import fit, whitening
from distill.families.shape import HeadShape
from distill.methods.basis import basis_for, noise_for, slow_pairs, still_channels
from distill.methods.method import Materials
from distill.models.weights import Read

_CARRIED = 0.5  # of the state, on the residual path
_SELF_ATTENTION = 16  # a position's score with itself
_LEAST_GAIN = 0.2
_COPY_LOGITS = 7.0
_RECENCY = 3.25  # A far place's score is lower by this much.


def first_weights(shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
    device, width, size = materials.device, shape.hidden, shape.head_size
    still = still_channels(shape)
    basis = basis_for(shape, len(still), materials)
    noise = noise_for(materials)

    passing = (shape.heads - 1) * size
    inputs = torch.cat([basis.table[basis.tokens], basis.states], 1)
    change = fit(inputs, basis.next_states - _CARRIED * basis.states)
    left, gains, right = torch.linalg.svd(change, full_matrices=False)
    q = (_SELF_ATTENTION / size**0.5) ** 0.5 * noise(shape.heads * size, 2 * width)
    q[passing:] *= 0.05
    k = q.clone()
    balance = (inputs @ basis.query.T).std().sqrt() * size**0.25
    q[passing + still] = basis.query * size**0.5 / balance
    k[passing + still, 2 * width - len(still) + torch.arange(len(still))] = balance
    slow, constant = passing + slow_pairs(shape), fit(inputs, inputs.new_ones(len(inputs), 1))
    q[slow] = k[slow] = constant * (_RECENCY * size**0.5 / max(len(slow), 1)) ** 0.5

    values = pad(noise(size, width - 1), (1, 0))  # The mean tells no token from another.
    seen = torch.cat([basis.tokens, torch.from_numpy(draft_ids).to(device)])
    v = torch.cat([right[:passing], pad(values, (0, width))])
    raising = _raising(basis.table[seen] @ values.T, basis.head[seen])
    o = torch.cat([(left * gains.clamp_min(_LEAST_GAIN))[:, :passing], raising], 1)
    for matrix in (q, k, v):
        matrix[:, width:] /= _CARRIED

    tensors: Tensors = {
        n: torch.ones(dims) for n, dims in shape.tensors().items() if len(dims) == 1
    }
    tensors |= {
        "embed.weight": basis.table,
        "head.weight": basis.head[draft_ids],
        "fc_norm.weight": basis.gain,
        "fc.weight": basis.fc,
        "0.state_norm.weight": torch.full((width,), _CARRIED),
        **{f"0.{name}.weight": matrix for name, matrix in zip("qkvo", (q, k, v, o), strict=True)},
        "0.gate.weight": noise(shape.ffn, width),
        "0.up.weight": noise(shape.ffn, width),
        "0.down.weight": 0.1 * noise(width, shape.ffn),
    }
    return lambda name: tensors[name].cpu().numpy()


def _raising(values: Tensor, rows: Tensor) -> Tensor:
    """Fits the map from a token's value to a state that raises its own row of the head most."""
    into = whitening(rows, rows.shape[1])[0]
    matrix = fit(values, rows @ into @ into.T)
    return matrix * _COPY_LOGITS / ((values @ matrix.T) * rows).sum(1).mean()
