"""An EAGLE-3 head's first weights: the best linear guess, laid out for training to refine.

Its state is the input of the teacher's last layer, partly whitened, and its tables are the teacher's in
the same coordinates. Attention starts out looking at its own position, because that is the only
way in for the token.
"""

import numpy as np
import torch
from torch import Tensor

from distill.cache import Sample
from distill.compute.block import Tensors, head_of, load_outer, standardise
from distill.families.eagle3 import HeadShape
from distill.weights import Read, Weights

_CARRIED = 0.5  # of the state, on the residual path
_SELF_ATTENTION = 1.2
_LEAST_GAIN = 0.2  # of a value's path, so that none starts out dead
_SHRINKAGE = 0.02
_ROWS = 16_000  # to fit on
_FLOOR = 0.01  # of the median variance; added to each, so that none is blown up
_LEVELLING = 0.5  # of the state's directions, where 1 would whiten them


def first_head(
    teacher: Weights,
    shape: HeadShape,
    draft_ids: np.ndarray,
    samples: list[Sample],
    device: torch.device,
    seed: int,
) -> Read:
    outer, width = load_outer(teacher, device), shape.hidden
    features, next_features, tokens = (x.to(device) for x in _some_features(samples))
    random = torch.Generator().manual_seed(seed)

    def noise(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=random).to(device) / columns**0.5

    table = standardise(outer["embed.weight"][: shape.vocab], shape)
    table = table @ _whitening(torch.cat([table[tokens[:, 1]], table[::4]]), width)[0]

    head = head_of(outer)[draft_ids] * outer["norm.weight"]
    spread = head.std(0).clamp_min(1e-12)
    last, next_last = (
        standardise(x[:, -shape.target_hidden :], shape) * spread for x in (features, next_features)
    )
    into, back = _whitening(last, width, _LEVELLING)
    head = (head - head.mean(0)) @ (back / spread).T

    gain = features.square().mean(0).clamp_min(1e-12).rsqrt()
    directions = _whitening(features * gain, 2 * width)[0]
    fc = _fit((features * gain) @ directions, last @ into) @ directions.T
    states = _CARRIED * standardise((features * gain) @ fc.T, shape)
    inputs = torch.cat([standardise(table[tokens[:, 2]], shape), states], 1)
    left, gains, values = torch.linalg.svd(_fit(inputs, next_last @ into - states), False)
    queries = _SELF_ATTENTION * noise(width, 2 * width) / inputs.square().mean().sqrt()

    tensors: Tensors = {
        n: torch.ones(dims) for n, dims in shape.tensors().items() if len(dims) == 1
    }
    tensors |= {
        "embed.weight": table,
        "head.weight": 0.5 * head,  # a linear guess is far less sure than the teacher
        "fc_norm.weight": gain,
        "fc.weight": fc,
        "0.state_norm.weight": torch.full((width,), _CARRIED),
        "0.q.weight": queries,
        "0.k.weight": queries.clone(),
        "0.v.weight": values,
        "0.o.weight": left * gains.clamp_min(_LEAST_GAIN),
        "0.gate.weight": noise(shape.ffn, width),
        "0.up.weight": noise(shape.ffn, width),
        "0.down.weight": 0.1 * noise(width, shape.ffn),
    }
    return lambda name: tensors[name].cpu().numpy()


def _fit(inputs: Tensor, outputs: Tensor) -> Tensor:
    """[out, in], by ridge regression."""
    gram = (inputs.T @ inputs).cpu().double()
    gram.diagonal().add_(_SHRINKAGE * max(1, 8 * len(gram) / len(inputs)) * gram.diagonal().mean())
    return torch.linalg.solve(gram, (inputs.T @ outputs).cpu().double()).T.float().to(inputs.device)


def _some_features(samples: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    """From all over the text: features at a taught position, at the next, and tokens around it.

    The tokens are [rows, 3]: the one before, its own, and the next.
    """
    share = min(_ROWS / sum(int(np.count_nonzero(sample["role"])) for sample in samples), 1)
    rng, parts = np.random.default_rng(0), []
    for sample in samples:
        at = np.flatnonzero(sample["role"][1:] * (rng.random(len(sample) - 1) < share))
        around = np.maximum(at[:, None] + [-1, 0, 1], 0)
        parts.append((sample["features"][at], sample["features"][at + 1], sample["token"][around]))
    now, then, tokens = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True)
    )
    return now.float(), then.float(), tokens.long()


def _whitening(rows: Tensor, count: int, power: float = 1) -> tuple[Tensor, Tensor]:
    """Maps into the `count` main directions, [width, count], and back. The mean is among them."""
    variances, directions = torch.linalg.eigh((rows.T @ rows / len(rows)).cpu().double())
    variances, directions = variances.flip(0)[:count].clamp_min(0), directions.flip(1)[:, :count]
    floor = _FLOOR * variances.median() + 1e-6 * variances.mean()
    variances += floor
    spreads = variances ** (power / 2)
    spreads[0] = spreads[1] * (variances[0] / variances[1]).sqrt()  # the mean must not dominate
    spreads *= (variances / spreads**2).mean().sqrt()
    into, back = directions / spreads, (directions * spreads).T
    return into.float().to(rows.device), back.float().to(rows.device)
