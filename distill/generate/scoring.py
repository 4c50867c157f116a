"""Gives text that the teacher did not write its distributions."""

import torch

from distill.formats.cache import Sample
from distill.generate.batch import likeliest
from distill.llamacpp import Context


def scored(teacher: Context, sample: Sample) -> Sample:
    rows = sample.copy()
    teacher.rewind(0)
    logits = teacher.feed(rows["token"].tolist(), len(rows))
    rows["top"], rows["logprob"] = likeliest(torch.from_numpy(logits))
    return rows
