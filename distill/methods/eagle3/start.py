"""An EAGLE-3 head starts as the best linear guess, laid out for training to refine.

Its state is the input of the teacher's last layer, partly whitened, and its tables are the
teacher's in the same coordinates. The last channels hold codes of the token and of the one before.
Most attention heads look at their own position, which is the only way in for the next token. The
rest copy: they find where the last two tokens stood before, and put forward what followed.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.compute.block import Tensors, head_of, load_outer, standardise
from distill.compute.fitting import fit, whitening
from distill.families.shape import HeadShape
from distill.formats.samples import Samples
from distill.methods.method import Materials
from distill.models.weights import Read

_ROWS = 16_000  # to fit on
_WHITENING = 0.5  # of the state's directions
_CARRIED = 0.5  # of the state, on the residual path
_DOUBT = 0.5  # on the logits: a linear guess is far less sure than the teacher
_SELF_ATTENTION = 1.2
_LEAST_GAIN = 0.2

_COPYING_HEADS = 3
_TURNING_PAIRS = 10  # of a head's rotary pairs; the others barely turn, and do the matching
_BEFORE = 15  # channels that code the token before
_MATCHING = 1.57
_MATCHING_BEFORE = 1.25
_COPY_LOGITS = 12.0  # before the doubt


def first_weights(shape: HeadShape, draft_ids: np.ndarray, materials: Materials) -> Read:
    device = materials.device
    outer = load_outer(materials.teacher, device)
    width = shape.hidden
    coded = shape.head_size
    features, next_features, tokens = (x.to(device) for x in _some_features(materials.samples))
    random = torch.Generator().manual_seed(materials.seed)

    def noise(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=random).to(device) / columns**0.5

    def widened(x: Tensor) -> Tensor:
        return pad(x, (0, width - x.shape[1]))

    table = standardise(outer["embed.weight"][: shape.vocab], shape)
    table = table @ whitening(torch.cat([table[tokens[:, 1]], table[::4]]), width)[0]
    table = standardise(widened(table), shape)

    head = head_of(outer) * outer["norm.weight"]
    spread = head.std(0).clamp_min(1e-12)
    last, next_last = (
        standardise(x[:, -shape.target_hidden :], shape) * spread for x in (features, next_features)
    )
    into, back = whitening(last, width - coded, _WHITENING)
    head = (head - head[tokens[:, 1]].mean(0)) @ (back / spread).T

    code = noise(coded - _BEFORE, width)
    code[:, 0] = 0  # the mean tells no token from another
    code /= (table[tokens[:, 1]] @ code.T).std(0)[:, None]
    codes = table[tokens[:, 1]] @ code.T, table[tokens[:, 0]] @ code[:_BEFORE].T
    gain = features.square().mean(0).clamp_min(1e-12).rsqrt()
    directions = whitening(features * gain, 3 * width // 2)[0]
    whitened = (features * gain) @ directions
    fc = fit(whitened, torch.cat([pad(last @ into, (0, width - coded - len(back))), *codes], 1))
    fc[-_BEFORE:] /= (whitened @ fc[-_BEFORE:].T).std()

    states = standardise(whitened @ fc.T, shape)
    inputs = torch.cat([table[tokens[:, 2]], states], 1)
    change = fit(inputs, widened(next_last @ into) - _CARRIED * states)
    left, gains, v = torch.linalg.svd(change, full_matrices=False)
    q = _SELF_ATTENTION * noise(width, 2 * width)
    k = q.clone()
    o = left * gains.clamp_min(_LEAST_GAIN)

    copying = min(_COPYING_HEADS, shape.heads // 2) * coded
    if copying:
        _match_tokens(q[-copying:], k[-copying:], code, shape)
        v[-copying:] = pad(noise(copying, width - 1), (1, width))
        seen = torch.cat([tokens[:, 1], torch.from_numpy(draft_ids).to(device)])
        o[:, -copying:] = widened(_raising(table[seen] @ v[-copying:, :width].T, head[seen]).T).T
    for matrix in (q, k, v):
        matrix[:, width:] /= _CARRIED

    tensors: Tensors = {
        n: torch.ones(dims) for n, dims in shape.tensors().items() if len(dims) == 1
    }
    tensors |= {
        "embed.weight": table,
        "head.weight": _DOUBT * widened(head[draft_ids]),
        "fc_norm.weight": gain,
        "fc.weight": fc @ directions.T,
        "0.state_norm.weight": torch.full((width,), _CARRIED),
        **{f"0.{name}.weight": matrix for name, matrix in zip("qkvo", (q, k, v, o), strict=True)},
        "0.gate.weight": noise(shape.ffn, width),
        "0.up.weight": noise(shape.ffn, width),
        "0.down.weight": 0.1 * noise(width, shape.ffn),
    }
    return lambda name: tensors[name].cpu().numpy()


def _match_tokens(q: Tensor, k: Tensor, code: Tensor, shape: HeadShape) -> None:
    """A query has the next token and its own; a key has its own token and the one before."""
    size = shape.head_size
    width = shape.hidden
    still = torch.arange(size).view(2, -1)[:, _TURNING_PAIRS:].flatten()
    first = still[:-_BEFORE]
    second = still[-_BEFORE:]
    own = 2 * width - size + torch.arange(size - _BEFORE)
    before = 2 * width - _BEFORE + torch.arange(_BEFORE)
    for queries, keys in zip(q.mul_(0.05).split(size), k.mul_(0.05).split(size), strict=True):
        queries[first, :width] = _MATCHING * code[: len(first)]
        keys[first, own[: len(first)]] = _MATCHING
        queries[second, own[:_BEFORE]] = keys[second, before] = _MATCHING_BEFORE


def _raising(values: Tensor, rows: Tensor) -> Tensor:
    """Fits the map from a token's value to a state that raises its own row of the head most."""
    into = whitening(rows, rows.shape[1])[0]
    matrix = fit(values, rows @ into @ into.T)
    return matrix * _COPY_LOGITS / ((values @ matrix.T) * rows).sum(1).mean()


def _some_features(samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """Samples the features at a position and at the next, and the tokens around it.

    The tokens are [rows, 3]: the one before, its own, and the next.
    """
    share = min(_ROWS / sum(int(np.count_nonzero(sample["role"])) for sample in samples), 1)
    rng = np.random.default_rng(0)
    parts = []
    for sample in samples:
        at = np.flatnonzero(sample["role"][1:] * (rng.random(len(sample) - 1) < share))
        around = np.maximum(at[:, None] + [-1, 0, 1], 0)
        parts.append((sample["features"][at], sample["features"][at + 1], sample["token"][around]))
    now, then, tokens = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True)
    )
    return now.float(), then.float(), tokens.long()
