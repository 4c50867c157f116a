"""Chooses the coordinates in which a head that attends holds the target's states.

A state's first channels hold its content: the input of the teacher's last layer, partly whitened,
with what a middle layer adds about the next token. Its last channels hold the key by which it is
found again, for copying. The head's tables are the teacher's, in the same coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.compute.attention import frequencies
from distill.compute.block import head_of, load_outer, standardise
from distill.compute.fitting import fit, whitening
from distill.families.shape import HeadShape
from distill.formats.samples import Samples
from distill.methods.head import FITTED_ROWS
from distill.methods.method import Materials
from distill.methods.pointer import Pointer, Text

Noise = Callable[[int, int], Tensor]

_POINTED = 130_000  # rows to fit the pointer on
_WHITENING = 0.5  # of the content's directions
_DOUBT = 0.5  # on the logits: a linear guess is far less sure than the teacher
_TURNING = 1 / 3  # of the rotary pairs, with a base of 1e12
_SLOW = 1.6e-3  # radians a token
_SHRINKAGE = 0.3  # of what the middle layer adds


@dataclass(frozen=True)
class Basis:
    table: Tensor  # [vocab, width]: the embedding
    head: Tensor  # [vocab, width]
    gain: Tensor  # [features]
    fc: Tensor  # [width, features]. It takes features that have their gain.
    query: Tensor  # [key, 2 * width]. It takes the next token's embedding beside a state.
    # These have a row for each of some positions.
    states: Tensor
    tokens: Tensor  # the next ones
    next_states: Tensor  # as the head should give them


def still_channels(shape: HeadShape) -> Tensor:
    """Lists those of an attention head that RoPE barely turns, so they match at any distance."""
    pairs = torch.arange(shape.head_size).view(2, -1)
    return pairs[:, round(_TURNING * pairs.shape[1]) :].flatten()


def slow_pairs(shape: HeadShape) -> Tensor:
    """Lists the rotary pairs that turn only over thousands of tokens.

    A constant query and key in these make far places count for less. Otherwise a long context's
    many chance matches would drown out the good one.
    """
    turns = frequencies(shape)[0][: round(_TURNING * shape.head_size / 2)]
    return (turns < _SLOW).nonzero().flatten()


def basis_for(
    shape: HeadShape, keyed: int, materials: Materials, *, flagged: bool = False
) -> Basis:
    """So many channels are `keyed`. If it is `flagged`, the one before them is a constant."""
    device, width = materials.device, shape.hidden
    content = width - keyed - flagged
    outer = load_outer(materials.teacher, device)
    features, later, tokens = (x.to(device) for x in _some_features(materials.with_states))

    table = standardise(outer["embed.weight"][: shape.vocab], shape)
    table = table @ whitening(torch.cat([table[tokens], table[::4]]), width)[0]
    table = standardise(widened(table, width), shape)

    head = head_of(outer) * outer["norm.weight"]
    if materials.teacher.shape.layer_norm:  # It takes out a state's mean.
        head -= head.mean(1, keepdim=True)
    spread = head.std(0).clamp_min(1e-12)

    def tap(rows: Tensor, number: int) -> Tensor:
        return standardise(rows.split(shape.target_hidden, 1)[number], shape) * spread

    into, back = whitening(tap(features, -1), content, _WHITENING)
    head = (head - head[tokens].mean(0)) @ (back / spread).T
    last, next_last = (tap(rows, -1) @ into for rows in (features, later))
    if "norm.bias" in outer:  # The first channel is nearly constant, so it can carry a bias.
        bias = head_of(outer) @ outer["norm.bias"]
        head[:, 0] += (bias - bias[tokens].mean()) / last[:, 0].mean()
    middle = tap(features, -2) @ whitening(tap(features, -2), 2 * content // 3)[0]
    wanted = last + _added(last, middle, table[tokens], next_last)

    gain = features.square().mean(0).clamp_min(1e-12).rsqrt()
    directions = whitening(features * gain, 3 * width // 2)[0]
    whiten = gain[:, None] * directions
    whitened, next_whitened = features @ whiten, later @ whiten
    wanted = pad(widened(wanted / wanted.std(), content), (0, flagged), value=1)
    contents = fit(whitened, wanted)

    pointer = Pointer(shape, keyed, contents, table)
    pointer.start(whitened, tokens, next_whitened)
    samples = materials.with_states.spread(_POINTED)
    pointer.learn([Text.of(sample, whiten) for sample in samples], materials.seed)
    fc, query = pointer.result(whitened)
    next_states = torch.cat([widened(next_last, width - keyed), next_whitened @ fc[-keyed:].T], 1)
    return Basis(
        table,
        _DOUBT * widened(head, width),
        gain,
        fc @ directions.T,
        query,
        standardise(whitened @ fc.T, shape),
        tokens,
        next_states,
    )


def noise_for(materials: Materials) -> Noise:
    """Gives seeded random matrices, each of which keeps the size of its input."""
    random = torch.Generator().manual_seed(materials.seed)

    def noise(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=random).to(materials.device) / columns**0.5

    return noise


def widened(x: Tensor, width: int) -> Tensor:
    return pad(x, (0, width - x.shape[1]))


def _added(last: Tensor, middle: Tensor, embedded: Tensor, following: Tensor) -> Tensor:
    """Gives the change to `last` that tells a linear guess what `middle` would have told it."""
    inputs = last, middle, embedded
    own, other, _ = fit(torch.cat(inputs, 1), following).split([x.shape[1] for x in inputs], 1)
    gram = (own.T @ own).cpu()
    gram.diagonal().add_(_SHRINKAGE * gram.diagonal().mean() + 1e-12)
    return middle @ torch.linalg.solve(gram, (own.T @ other).cpu()).T.to(middle.device)


def _some_features(samples: Samples) -> tuple[Tensor, Tensor, Tensor]:
    """Samples the features at a position and at the next, and that next token."""
    some = list(samples.spread(2 * FITTED_ROWS))
    share = min(FITTED_ROWS / sum(int(np.count_nonzero(sample["role"])) for sample in some), 1)
    rng = np.random.default_rng(0)
    parts = []
    for sample in some:
        at = np.flatnonzero(sample["role"][1:] * (rng.random(len(sample) - 1) < share))
        parts.append((sample["features"][at], sample["features"][at + 1], sample["token"][at + 1]))
    now, then, tokens = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True)
    )
    return now.float(), then.float(), tokens.long()
