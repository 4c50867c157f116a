"""Turns one forward pass of a target into samples for its draft."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distill.formats.samples import ROW, TOP_K, Role, Sample
from distill.util.errors import DistillError

_IGNORED = -100  # transformers' label for no loss
_ROWS = 256  # of logits, in float32 at once


@torch.no_grad()
def samples_of(inputs: dict[str, Any], logits: Tensor | None, vocab_size: int) -> list[Sample]:
    """The draft learns wherever the target takes a loss. Without `labels`, that is everywhere."""
    tokens = inputs.get("input_ids")
    if tokens is None or logits is None or logits.shape[:2] != tokens.shape:
        raise DistillError(
            "co-training needs a target that is given input_ids, and returns logits for all of "
            "them. Turn off any fused loss, such as use_liger_kernel."
        )
    mask, labels, positions = map(inputs.get, ("attention_mask", "labels", "position_ids"))
    real = mask.bool() if mask is not None and mask.dim() == 2 else tokens >= 0
    has_loss = real if labels is None else real & (labels != _IGNORED)
    first = tokens < 0 if positions is None else (positions == 0).expand_as(tokens)
    samples = []
    for row in range(len(tokens)):
        places = real[row].nonzero()[:, 0]
        for part in places.tensor_split(first[row, places].nonzero()[:, 0].cpu()):  # if packed
            if has_loss[row, part[1:]].any():
                samples.append(
                    _sample(tokens[row], has_loss[row], logits[row, :, :vocab_size], part)
                )
    return samples


def _sample(tokens: Tensor, has_loss: Tensor, logits: Tensor, places: Tensor) -> Sample:
    at = has_loss[places[1:]].nonzero()[:, 0]
    rows = np.zeros(int(at[-1]) + 1, ROW)
    rows["token"] = tokens[places[: len(rows)]].clamp_max(logits.shape[1] - 1).cpu()
    for some in at.split(_ROWS):
        best = logits[places[some].to(logits.device)].float().log_softmax(1).topk(TOP_K)
        where = some.cpu().numpy()
        rows["role"][where] = Role.ANSWER
        rows["top"][where] = best.indices.cpu()
        rows["logprob"][where] = best.values.clamp_min(-1e4).cpu()
    return rows
