"""Gives text that the teacher did not write its distributions."""

import torch

from distill.formats.cache import Sample
from distill.generate.batch import likeliest
from distill.llamacpp import Slot
from distill.llamacpp.contexts.layout import BATCH


def scored(teacher: Slot, sample: Sample, first: int = 0) -> Sample:
    """Rows before the `first` stay as they are. One batch's logits are held at a time."""
    sample = sample.copy()
    teacher.rewind(0)
    for start in range(first, len(sample), BATCH):
        rows = sample[start : start + BATCH]
        unread = sample["token"][len(teacher.tokens) : start + len(rows)]
        logits = teacher.feed(unread.tolist(), len(rows))
        rows["top"], rows["logprob"] = likeliest(torch.from_numpy(logits))
    return sample
