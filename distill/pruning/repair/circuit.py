"""This circuit predicts what followed the last tokens when they were last seen.

It takes three heads in each of the first two layers, and a few channels of the stream:

    embedding  gives each token a random signature, and a random code for the head to match
    layer 0    fetches the signatures of the three tokens before
    layer 1    attends to where those match the latest one, two and three tokens, and outputs the
               code of the token there

Where nothing matches, attention rests on an anchor: a token that has no code.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from distill.compute.attention import frequencies
from distill.families.shape import Shape
from distill.pruning.shapes import CHANNELS, CODE_BITS

Heads = Iterator[list[Tensor]]  # q, k, v and o, on the circuit's channels

_BITS = (14, 10, 6)  # of the signature that are compared: for the latest token, then further back

# The first 64 channels are fetched and matched, and the code lives in the last 64.
_ONE, _ANCHOR, _PEAK, _WAVES = range(_BITS[0], _BITS[0] + 4)
_SIGNATURES = (0, *accumulate(_BITS[:-1], initial=32))  # where each starts, by how far back it is
CODE = slice(64, CHANNELS)

CODE_GROWTH = 30 / 7  # for each unit of boost: the fetched code must drown out the token's own
LOUDEST_KEY = 6.0  # The root mean square of a query or a key stays under this,
LOUDEST_OUTPUT = 20.0  # and that of a layer's output under this.

_POSITION_PAIRS = 10
_WAVE_TURNS = 0.464 ** torch.arange(7)  # These stand in for RoPE where positions are learned.
_POSITION_MARGIN = 7.4  # The wanted token's score leads its neighbours' by this much.
_ANCHOR_SHARPNESS = 80.0
_MATCH_SHARPNESS = 40.0
_TYPICAL_DISTANCE = 300  # Matches are best this many tokens back.
_MOST_TURN = 0.7  # Within this angle, close matches are still good.


@dataclass(frozen=True)
class _Matcher:
    threshold: float  # the share of a full match below which attention rests on the anchor
    boost: float  # added to the copied token's logit


_MATCHERS = (_Matcher(0.96, 4.5), _Matcher(0.9, 4), _Matcher(0.86, 2.5))  # of 1, 2 and 3 tokens


def token_bits(vocab_size: int, anchor: int, seed: int) -> Tensor:
    """Each code sums to zero, so that it does not shift a LayerNorm's mean."""
    noise = torch.rand(vocab_size, CHANNELS, generator=torch.Generator().manual_seed(seed))
    bits = (noise < 0.5) * 2.0 - 1
    bits[:, CODE] = noise[:, CODE].argsort(1) % 2 * 2.0 - 1
    bits[:, _ANCHOR : CODE.start] = bits[anchor, CODE] = 0
    bits[:, _ONE] = bits[anchor, _ANCHOR] = 1
    bits[:, _PEAK] = 8 / 7  # Q4_0 spans -8 to 7 of its block's peak; this makes both signs exact
    return bits


def position_waves(context: int) -> Tensor:
    angles = torch.arange(context)[:, None] * _WAVE_TURNS
    waves = torch.zeros(context, CHANNELS)
    waves[:, _WAVES : _WAVES + 2 * len(_WAVE_TURNS)] = torch.cat([angles.cos(), angles.sin()], 1)
    return waves


def _fetching(shape: Shape, anchor: Tensor) -> Heads:
    """A key holds only its position, and each head's query lines up with one so far back."""
    size = shape.head_size
    turns = frequencies(shape)[0] if shape.rope else _WAVE_TURNS
    pairs = torch.arange(len(turns))[:_POSITION_PAIRS]
    strength = (_POSITION_MARGIN * size**0.5 / float((1 - turns[pairs].cos()).sum())) ** 0.5
    for number, bits in enumerate(_BITS):
        _, k, v, o = _blank(size)
        if shape.rope:
            k[pairs, _ONE] = strength
        else:
            waves = torch.arange(2 * len(turns))
            k[waves, _WAVES + waves] = strength
        # An anchor attends to anchors, so that all have one key in the next layer.
        k[-1, _ANCHOR] = (_ANCHOR_SHARPNESS * size**0.5) ** 0.5
        own, fetched = torch.arange(_BITS[0]), torch.arange(bits)
        v[own, own] = o[_SIGNATURES[number + 1] + fetched, fetched] = 1
        yield [_turned_back(k, turns * (number + 1)), k, v, o]


def _matching(shape: Shape, anchor: Tensor) -> Heads:
    """Signatures are compared where RoPE turns least, so that distance hardly matters."""
    size = shape.head_size
    turns = frequencies(shape, 1)[0] if shape.rope else torch.zeros(0)
    turning, still = torch.arange(size).tensor_split([2 * len(turns)])
    slowest_first = torch.cat([still, turning.view(2, len(turns)).T.flip(0).flatten()])
    rest, *places = slowest_first[: 2 + sum(_BITS)].split([2, *_BITS])
    sharpness = (_MATCH_SHARPNESS * size**0.5 / sum(_BITS)) ** 0.5
    aim = (turns * _TYPICAL_DISTANCE).clamp_max(_MOST_TURN)
    for number, matcher in enumerate(_MATCHERS):
        q, k, v, o = _blank(size)
        for back, place in enumerate(places):
            bits = torch.arange(len(place))
            q[place, _SIGNATURES[back] + bits] = float(back <= number)
            k[place, _SIGNATURES[back + 1] + bits] = 1
            k[place, _ANCHOR] = -anchor[bits]  # This cancels what an anchor fetched.
        full_match = sum(_BITS[: number + 1])
        k[rest[0], _ANCHOR] = 4
        q[rest[0], _ONE] = matcher.threshold * full_match / 4
        v[:CODE_BITS, CODE] = torch.eye(CODE_BITS)
        o[CODE, :CODE_BITS] = torch.eye(CODE_BITS) * CODE_GROWTH * matcher.boost
        q *= sum(_BITS) / full_match
        yield [_turned_back(q * sharpness, aim), k * sharpness, v, o]


LAYERS = (_fetching, _matching)


def _blank(size: int) -> list[Tensor]:
    return [*(torch.zeros(size, CHANNELS) for _ in "qkv"), torch.zeros(CHANNELS, size)]


def _turned_back(q: Tensor, angles: Tensor) -> Tensor:
    """Gives queries that come into line with keys that far behind."""
    first, second, still = q.tensor_split([len(angles), 2 * len(angles)])
    cos = angles.cos()[:, None]
    sin = angles.sin()[:, None]
    return torch.cat([first * cos + second * sin, second * cos - first * sin, still])
