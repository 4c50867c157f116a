"""How loudly some channels should speak in the logits, judged by agreement and not by the loss.

The loss keeps the copying circuit quiet, since a confident wrong guess costs it dearly. A draft
pays the same for any wrong guess, so it does better to copy whenever that is likeliest to be right.
"""

import torch

from distill.formats.cache import Role, Sample
from distill.train.batches import Batch
from distill.train.student import Student

_GAINS = (1, 1.5, 2, 3, 4)


@torch.no_grad()
def tune_gain(student: Student, channels: slice, held_out: list[Sample]) -> dict[str, float]:
    """Scales these channels of the final norm by the best gain; returns it and its agreement."""
    agreed, count = torch.zeros(len(_GAINS)), 0
    for sample in held_out:
        batch = Batch.of([sample], student.device, Role.ANSWER)
        for hidden, top in zip(student.hidden(batch).split(128), batch.top.split(128), strict=True):
            logits, part = (
                hidden @ student.head.T,
                hidden[:, channels] @ student.head[:, channels].T,
            )
            for index, gain in enumerate(_GAINS):
                agreed[index] += int(
                    (logits.add(part, alpha=gain - 1).argmax(1) == top[:, 0]).sum()
                )
            count += len(top)
    best = int(agreed.argmax())
    student.trained["model.norm.weight"][channels] *= _GAINS[best]
    return {"copying_gain": _GAINS[best], "agreement": float(agreed[best]) / count}
