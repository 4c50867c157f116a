"""Gives text that the teacher did not write its distributions."""

import torch

from distill.formats.cache import Sample
from distill.generate.batch import likeliest
from distill.llamacpp import Context
from distill.llamacpp.context import BATCH


def scored(teacher: Context, sample: Sample, first: int = 0) -> Sample:
    """Rows before the `first` stay as they are. One batch's logits are held at a time."""
    sample = sample.copy()
    teacher.rewind(0)
    for start in range(first, len(sample), BATCH):
        rows = sample[start : start + BATCH]
        unread = sample["token"][len(teacher.tokens[0]) : start + len(rows)]
        logits = teacher.feed(unread.tolist(), len(rows))
        rows["top"], rows["logprob"] = likeliest(torch.from_numpy(logits))
    return sample
