"""A tuned head starts as it came, but scores the tokens that this text uses."""

import numpy as np
import torch
from torch.nn import functional

from distill.compute.fitting import Ridge
from distill.export.trimming import common_tokens
from distill.families.shape import HeadShape
from distill.formats.samples import token_uses
from distill.methods.method import Materials, Untrained
from distill.models.weights import Weights

_KEPT = 1.0  # A token that it scored counts as so many uses.
_FITTED = 32_768  # rows
_SHRINKAGE = 1e-3


def with_new_vocabulary(head: Weights, shape: HeadShape, materials: Materials) -> Untrained:
    scored = old = head.draft_ids()
    if shape.draft_vocab == shape.vocab:
        scored = np.arange(shape.vocab)
    else:
        uses = token_uses(materials.samples, materials.teacher.shape.vocab)[: shape.vocab]
        uses[old[old < shape.vocab]] += _KEPT
        keys = materials.target.file.tokenizer_keys()
        scored = np.array(common_tokens(keys, shape.draft_vocab, uses, multiple=1))
    tables = {
        "embed.weight": (np.arange(head.shape.vocab), np.arange(shape.vocab)),
        "head.weight": (old, scored),
    }

    def read(name: str) -> np.ndarray:
        like = next(filter(name.endswith, tables), None)
        return _rows(head.read(name), *tables[like], materials, like) if like else head.read(name)

    return Untrained(shape, read, None if "head.weight" in shape.borrowed else scored)


def _rows(
    rows: np.ndarray, had: np.ndarray, wanted: np.ndarray, materials: Materials, like: str
) -> np.ndarray:
    """Takes the rows of the tokens that it `had`. Any other's is a linear map of the teacher's."""
    places = np.full(max(had.max(), wanted.max()) + 1, -1)
    places[had] = np.arange(len(had))
    result = rows[places[wanted]]
    if (is_new := places[wanted] < 0).any():
        table = materials.teacher.table(like)
        known = np.flatnonzero(had < len(table))[:: max(len(had) // _FITTED, 1)]
        inputs, new = (
            functional.pad(torch.from_numpy(table[ids]), (0, 1), value=float(table[:999].std()))
            for ids in (had[known], wanted[is_new])
        )
        regression = Ridge(torch.zeros(rows.shape[1], inputs.shape[1]))
        regression.add(inputs, torch.from_numpy(rows[known]), torch.ones(len(known)))
        result[is_new] = (new @ regression.solve(_SHRINKAGE).T).numpy()
    return result
