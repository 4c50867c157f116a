"""Tunes the weight of some channels in the logits, by agreement and not by the loss.

The loss keeps the copying circuit quiet, since a confident wrong guess costs it dearly. A draft
pays the same for any wrong guess, so it does better to copy whenever that is likeliest to be right.
"""

import torch

from distill.compute.device import to_device
from distill.formats.samples import Role, Sample
from distill.train.batches import Batch
from distill.train.learner import Learner
from distill.train.model import ModelLearner

_GAINS = (1, 1.5, 2, 3, 4)


@torch.no_grad()
def tune_gain(student: Learner, channels: slice, held_out: list[Sample]) -> tuple[float, float]:
    """Scales these channels of the final norm by the best gain; returns it and its agreement."""
    assert isinstance(student, ModelLearner)
    agreed = torch.zeros(len(_GAINS))
    count = 0
    for sample in held_out:
        (guesses,) = student.guesses(Batch([sample], Role.ANSWER), None)
        tops = to_device(sample["top"][guesses.rows], student.device)
        for hidden, top in zip(guesses.hidden.split(128), tops.split(128), strict=True):
            logits = hidden @ student.head.T
            part = hidden[:, channels] @ student.head[:, channels].T
            for index, gain in enumerate(_GAINS):
                agreed[index] += int(
                    (logits.add(part, alpha=gain - 1).argmax(1) == top[:, 0]).sum()
                )
            count += len(top)
    best = int(agreed.argmax())
    student.final_gain[channels] *= _GAINS[best]
    return _GAINS[best], float(agreed[best]) / count
