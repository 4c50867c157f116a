"""Rounds a matrix to the grid of Q4_0 or Q5_0, so that its outputs change least."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distill.formats.quant import BLOCK

_SHRINKS = (1.04, 1, 0.96, 0.92, 0.88)  # of llama.cpp's own step
_DAMPING = 0.05
_LAZY = 32  # columns that take their errors in one product


@dataclass(frozen=True)
class Grid:
    """Each block's largest weight has the lowest code, so llama.cpp's quantiser finds this grid."""

    codes: Tensor  # [out, blocks, BLOCK], in 8 bits
    steps: Tensor  # [out, blocks, 1]

    def weights(self) -> Tensor:
        return (self.codes * self.steps).flatten(1)


def rounded(weights: Tensor, gram: Tensor, bits: int) -> Grid:
    """Each column makes up for the errors before it, as in GPTQ (arXiv 2210.17323).

    `gram` is that of the matrix's inputs. The columns with the most energy go first.
    """
    lowest = -(1 << bits - 1)
    blocks = weights.unflatten(1, (-1, BLOCK))
    largest = blocks.abs().argmax(2, keepdim=True)
    steps = _best_steps(blocks, largest, lowest)
    highest = torch.full_like(blocks, -lowest - 1).scatter_(2, largest, lowest)
    order = gram.diagonal().argsort(descending=True, stable=True)
    columns = (x.flatten(1).T[order] for x in (blocks, steps.expand_as(blocks), highest))
    codes = _with_feedback(*columns, lowest=lowest, feedback=_feedback(gram[order][:, order]))
    return Grid(codes[order.argsort()].T.reshape(blocks.shape).to(torch.int8), steps)


def _best_steps(blocks: Tensor, largest: Tensor, lowest: int) -> Tensor:
    own = blocks.gather(2, largest) / lowest
    tried = torch.stack([(own * shrink).half().float() for shrink in _SHRINKS])
    errors = []
    for steps in tried:
        codes = (blocks / steps).nan_to_num_().round_().clamp_(lowest, -lowest - 1)
        codes.scatter_(2, largest, lowest)
        errors.append(codes.mul_(steps).sub_(blocks).square_().sum(2, keepdim=True))
    return tried.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]


def _feedback(gram: Tensor) -> Tensor:
    """Gives how much of each earlier column's error a column takes on, as [columns, earlier]."""
    gram = gram.double()
    energy = gram.diagonal()
    energy += _DAMPING * (energy + energy.median()) / 2 + 1e-20
    upper = torch.linalg.cholesky(gram.flip(0, 1)).flip(0, 1)
    return (upper / upper.diagonal()).T.float().contiguous()


def _with_feedback(*columns: Tensor, lowest: int, feedback: Tensor) -> Tensor:
    """numpy takes the small steps, since its calls cost less than torch's."""
    weights, steps, highest = (x.numpy() for x in columns)
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    codes = np.empty_like(weights)
    errors = np.empty_like(weights)
    shares = feedback.numpy()
    for start in range(0, len(weights), _LAZY):
        carried = feedback[start : start + _LAZY, :start] @ torch.from_numpy(errors[:start])
        for column, taken in enumerate(carried.numpy(), start):
            near = np.einsum("i,ij", shares[column, start:column], errors[start:column])
            wanted = np.rint((weights[column] + taken + near) * inverses[column])
            codes[column] = np.minimum(np.maximum(wanted, lowest), highest[column])
            errors[column] = weights[column] - codes[column] * steps[column]
    return torch.from_numpy(codes)
