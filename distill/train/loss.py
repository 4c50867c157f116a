"""Computes losses against the teacher's top tokens, a few rows of logits at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distill.compute.device import to_device

_MOST_LOGITS = 1 << 22  # held at once
_SAMPLED = 2048
_POWER = 0.25
_TEMPERATURE = 0.7

# It takes the student's and the teacher's log-probabilities of the teacher's top tokens, and which
# of those the student scores, each [rows, k]. It gives each row's loss.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Columns:
    """Holds the part of the head that a batch is scored on."""

    head: Tensor  # [columns, width]
    bias: Tensor | None  # [columns]
    top: Tensor  # [rows, k]: the teacher's tokens, as columns; -1 where the head has none

    def logits(self, hidden: Tensor) -> Tensor:
        logits = (hidden.to(self.head.dtype) @ self.head.T).float()
        return logits if self.bias is None else logits.add_(self.bias)

    @property
    def rows_at_once(self) -> int:
        return max(_MOST_LOGITS // len(self.head) // 32, 1) * 32


def all_columns(head: Tensor, top: np.ndarray, bias: Tensor | None = None) -> Columns:
    return Columns(head, bias, to_device(top.astype(np.int64), head.device))


def sampled_columns(
    head: Tensor, top: np.ndarray, rng: np.random.Generator, dtype: torch.dtype
) -> Columns:
    """Takes every token that the teacher ranks in the batch, and a weighted draw of the rest.

    The full head would be most of a small student's cost.
    """
    is_ranked = np.zeros(len(head), bool)
    is_ranked[top[top >= 0]] = True
    ranked, others = np.flatnonzero(is_ranked), np.flatnonzero(~is_ranked)
    if len(others) <= 2 * _SAMPLED:
        return all_columns(head.to(dtype), top)
    # Matrix kernels are compiled for each size, so the draw fills the columns up to a round number.
    drawn = rng.choice(others, _SAMPLED + -len(ranked) % 256, replace=False)
    ids = to_device(np.concatenate([ranked, drawn]), head.device)
    log_weight = head.new_zeros(len(ids))
    log_weight[len(ranked) :].fill_(math.log(len(others) / len(drawn)))
    columns = np.where(top >= 0, is_ranked.cumsum()[top] - 1, -1)
    return all_columns(head.index_select(0, ids).to(dtype), columns, log_weight)


def kl_loss(student: Tensor, teacher: Tensor, scored: Tensor) -> Tensor:
    """Gives the KL from the teacher. The tail counts as one outcome."""
    wanted = teacher.exp() * scored
    tail = (1 - teacher.exp().sum(1)).clamp_min(0)
    student_tail = 1 - (student.exp() * scored).sum(1)
    in_top = torch.xlogy(wanted, wanted) - wanted * student
    return in_top.sum(1) + torch.xlogy(tail, tail) - tail * student_tail.clamp_min(1e-6).log()


def cross_entropy(student: Tensor, teacher: Tensor, scored: Tensor) -> Tensor:
    """Takes the teacher's likeliest token for the label."""
    return -student[:, 0] * scored[:, 0]


def generalised_cross_entropy(student: Tensor, teacher: Tensor, scored: Tensor) -> Tensor:
    """Gives the generalised cross-entropy (arXiv 1805.07836) to a sharpened teacher.

    KL spends a weak student on tokens that it will never get right; this gives up on those.
    """
    wanted = (teacher / _TEMPERATURE).softmax(1) * scored
    return (1 - (wanted * (_POWER * student).exp()).sum(1)) / _POWER


LOSSES: dict[str, Loss] = {"kl": kl_loss, "ce": cross_entropy, "gce": generalised_cross_entropy}


def loss_of_logits(loss: Loss, logits: Tensor, top: Tensor, teacher: Tensor) -> Tensor:
    return loss(logits.log_softmax(1).gather(1, top.clamp_min(0)), teacher, top >= 0)


@torch.no_grad()
def loss_and_gradient(
    loss: Loss, hidden: Tensor, columns: Columns, teacher: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the mean loss, and its gradient for `hidden` [rows, width]. The head is frozen.

    The softmax's gradient is written out, since autograd's takes twice the passes over the logits.
    """
    count = max(len(hidden), 1)
    total = teacher.new_zeros(())
    gradients = []
    parts = (x.split(columns.rows_at_once) for x in (hidden, columns.top, teacher))
    for part, top, wanted in zip(*parts, strict=True):
        logprobs = columns.logits(part).log_softmax(1)
        with torch.enable_grad():
            student = logprobs.gather(1, places := top.clamp_min(0)).requires_grad_()
            value = loss(student, wanted, top >= 0).sum() / count
            (slope,) = torch.autograd.grad(value, student)
        slopes = logprobs.exp_().mul_(-slope.sum(1, keepdim=True)).scatter_add_(1, places, slope)
        gradients.append(slopes.to(columns.head.dtype) @ columns.head)
        total += value
    return total, torch.cat(gradients).to(hidden.dtype)


def clipped_by_token(gradient: Tensor) -> Tensor:
    """Every token attends to the first, whose gradient would be hundreds of times any other's."""
    norms = gradient.norm(dim=-1, keepdim=True, dtype=torch.float32)
    flat = norms.flatten()
    limit = 1.5 * flat.where(flat > 0, torch.nan).nanquantile(0.9).nan_to_num()
    return gradient * (limit / norms.clamp_min(1e-30)).clamp_max(1).to(gradient.dtype)


def clip_by_token(output: Tensor) -> Tensor:
    if output.requires_grad:
        output.register_hook(clipped_by_token)
    return output
