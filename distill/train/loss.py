"""Computes losses against the teacher's top tokens, a few rows of logits at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MOST_LOGITS = 1 << 22  # held at once
_SAMPLED = 2048
_POWER = 0.25
_TEMPERATURE = 0.7

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Columns:
    """Holds the part of the head that a batch is scored on."""

    head: Tensor  # [columns, width]
    log_weight: Tensor  # [columns]: how many tokens each stands for
    top: Tensor  # [rows, k]: the teacher's tokens, as columns; -1 where the head has none


def all_columns(head: Tensor, top: Tensor) -> Columns:
    return Columns(head, head.new_zeros(len(head)), top)


def sampled_columns(head: Tensor, top: Tensor, rng: np.random.Generator) -> Columns:
    """Takes every token that the teacher ranks in the batch, and a weighted draw of the rest.

    The full head would be most of a small student's cost.
    """
    ranked, columns = top.clamp_min(0).unique(return_inverse=True)
    others = np.setdiff1d(np.arange(len(head)), ranked.cpu().numpy(), assume_unique=True)
    if len(others) <= 2 * _SAMPLED:
        return all_columns(head, top)
    drawn = torch.from_numpy(rng.choice(others, _SAMPLED, replace=False)).to(ranked.device)
    log_weight = head.new_zeros(len(ranked) + _SAMPLED)
    log_weight[len(ranked) :] = math.log(len(others) / _SAMPLED)
    return Columns(head[torch.cat([ranked, drawn])], log_weight, columns.where(top >= 0, -1))


def _logprobs_at(top: Tensor, logits: Tensor) -> Tensor:
    return logits.gather(1, top.clamp_min(0)) - logits.logsumexp(1, keepdim=True)


def kl_loss(logits: Tensor, top: Tensor, teacher: Tensor) -> Tensor:
    """Gives each row's KL from the `teacher` log-probabilities. The tail counts as one outcome."""
    student = _logprobs_at(top, logits)
    wanted = teacher.exp() * (top >= 0)
    tail = (1 - teacher.exp().sum(1)).clamp_min(0)
    student_tail = 1 - (student.exp() * (top >= 0)).sum(1)
    in_top = torch.xlogy(wanted, wanted) - wanted * student
    return in_top.sum(1) + torch.xlogy(tail, tail) - tail * student_tail.clamp_min(1e-6).log()


def generalised_cross_entropy(logits: Tensor, top: Tensor, teacher: Tensor) -> Tensor:
    """Gives each row's generalised cross-entropy (arXiv 1805.07836) to a sharpened teacher.

    KL spends a weak student on tokens that it will never get right; this gives up on those.
    """
    student = _logprobs_at(top, logits)
    wanted = (teacher / _TEMPERATURE).softmax(1)
    return (1 - (wanted * (_POWER * student).exp()).sum(1)) / _POWER


def loss_and_gradient(
    loss: Loss, hidden: Tensor, columns: Columns, teacher: Tensor, dtype: torch.dtype
) -> tuple[float, Tensor]:
    """Gives the mean loss, and its gradient for `hidden` [rows, width]. The head is frozen."""
    head = columns.head.to(dtype)
    step = max(_MOST_LOGITS // len(columns.head), 16)
    total = hidden.new_zeros(())
    gradients = []
    for part, top, wanted in zip(
        *(x.split(step) for x in (hidden, columns.top, teacher)), strict=True
    ):
        part = part.detach().requires_grad_()
        logits = (part.to(dtype) @ head.T).float() + columns.log_weight
        value = loss(logits, top, wanted).sum() / len(hidden)
        gradients.append(torch.autograd.grad(value, part)[0])
        total = total + value.detach()
    return float(total), torch.cat(gradients)


def clip_by_token(output: Tensor) -> Tensor:
    """Every token attends to the first, whose gradient would be hundreds of times any other's."""

    def clip(gradient: Tensor) -> Tensor:
        norms = gradient.norm(dim=-1, keepdim=True, dtype=torch.float32)
        flat = norms.flatten()
        limit = 1.5 * flat.where(flat > 0, torch.nan).nanquantile(0.9).nan_to_num()
        return gradient * (limit / norms.clamp_min(1e-30)).clamp_max(1).to(gradient.dtype)

    if output.requires_grad:
        output.register_hook(clip)
    return output
