"""Medusa heads get their first weights here, in closed form."""

import numpy as np
import torch
from torch import Tensor

from distill.compute.block import head_of, load_outer, standardise
from distill.compute.fitting import fit, whitening
from distill.families.shape import HeadShape
from distill.methods.medusa.pairs import column, pairs
from distill.methods.method import Materials
from distill.models.weights import Read

_ROWS = 32_000  # The fit uses about this many.
_WHITENING = 0.5  # The embedding's directions are whitened by this power.


def first_weights(shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
    """Each starts as the best linear guess at the teacher's later state, read by its own head."""
    samples = list(materials.with_states.spread(3 * _ROWS // 2))
    device = materials.device
    outer = load_outer(materials.teacher, device)
    random = torch.Generator().manual_seed(materials.seed)
    share = min(_ROWS / sum(int(np.count_nonzero(sample["role"])) for sample in samples), 1)
    rng = np.random.default_rng(materials.seed)
    states, rows = pairs(samples, 1, share, rng, device)
    gain = 1 / states.std(0).clamp_min(1e-4)
    mean = states.mean(0)
    table = standardise(outer["embed.weight"][: shape.vocab], shape)
    seen = table[column(rows, "token", device).long()]
    table = table - seen.mean(0)
    into = whitening(torch.cat([seen - seen.mean(0), table[::4]]), shape.hidden, _WHITENING)[0]
    table = standardise(table @ into, shape)
    head = head_of(outer)
    head = (head - head[draft_ids].mean(0))[draft_ids] * _state_scale(head, rows, device)
    tensors = {
        "embed.weight": table,
        "state_norm.weight": gain,
        "state_norm.bias": -mean * gain,
        "head.weight": head / gain,
        "head.bias": head @ mean,
    }
    for number in range(shape.layers):
        states, rows = pairs(samples, number + 1, share, rng, device)
        inputs = torch.cat([(states - mean) * gain, table[column(rows, "token", device).long()]], 1)
        later = (column(rows, "features", device).float() - mean) * gain
        tensors[f"{number}.linear.weight"] = fit(inputs, later)
        up = torch.randn(shape.ffn, inputs.shape[1], generator=random) / inputs.shape[1] ** 0.5
        tensors[f"{number}.up.weight"] = up
        tensors[f"{number}.down.weight"] = torch.zeros(shape.hidden, shape.ffn)
    return lambda name: tensors[name].cpu().numpy()


def _state_scale(head: Tensor, rows: np.ndarray, device: torch.device) -> Tensor:
    """Cached states are normalised. This finds their usual size, from the teacher's logits."""
    rows = rows[:: len(rows) // 512 + 1]
    top, logprob = (column(rows, name, device)[:, :4] for name in ("top", "logprob"))
    logits = torch.einsum("rkw,rw->rk", head[top.long()], column(rows, "features", device).float())
    ours, theirs = (x - x.mean(1, keepdim=True) for x in (logits, logprob.float()))
    return (ours * theirs).sum() / ours.square().sum().clamp_min(1e-12)
