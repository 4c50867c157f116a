"""A circuit that predicts what followed the last tokens when they were last seen.

Teachers copy from their context with heads that depend on most of their layers, so a deep cut loses
the skill, and a short training run can't bring it back. It can be written down, though, with one KV
head in each of the first two layers and a few channels added to the stream:

    embedding  gives each token a random signature, and a random code for the head to match
    layer 0    fetches the signatures of the two tokens before
    layer 1    attends to where those match the latest two tokens, and outputs that token's code

The result is an ordinary model, and training goes on to tune these weights like any others.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.cache import Sample
from distill.compute.attention import frequencies
from distill.compute.block import Tensors
from distill.shape import Shape

_BITS, _EARLIER_BITS, _CODE_BITS = 18, 10, 64
CHANNELS = 128

# The added channels. The first 64 are fetched and matched; the code lives in the last 64.
_SIGNATURE = slice(0, _BITS)
_ONE, _ANCHOR = _BITS, _BITS + 1
_PREVIOUS = slice(32, 32 + _BITS)
_BEFORE_THAT = slice(_PREVIOUS.stop, _PREVIOUS.stop + _EARLIER_BITS)
_CODE = slice(64, CHANNELS)

_POSITION_PAIRS, _POSITION_SHARPNESS = 10, 80.0
_MATCH_SHARPNESS = 30.0
_TYPICAL_DISTANCE = 300
_CODE_GROWTH = 30.0  # the fetched code must drown out the token's own


@dataclass(frozen=True)
class _Matcher:
    earlier: float  # the weight of the second-last token
    threshold: float  # the share of a full match below which attention rests on the anchor
    boost: float  # added to the copied token's logit


_MATCHERS = (_Matcher(1, 0.8, 7), _Matcher(0, 0.8, 4))


def anchor_token(samples: list[Sample]) -> int | None:
    """A template token in every sample that the teacher hardly writes. Attention rests on it."""
    everywhere = set.intersection(*(set(sample["token"][1:].tolist()) for sample in samples))
    tokens = np.concatenate([sample["token"][1:] for sample in samples])
    written = np.concatenate([sample["role"][:-1] > 0 for sample in samples])
    given = [token for token in sorted(everywhere) if written[tokens == token].mean() < 0.05]
    return max(given, key=lambda token: int((tokens == token).sum()), default=None)


def reserved_kv_heads(shape: Shape) -> int:
    return -(-2 // shape.group)


def has_room(shape: Shape) -> bool:
    plain_attention = shape.rope and not (shape.layer_norm or shape.qk_norm)
    roomy = shape.layers >= 3 and shape.hidden >= 3 * CHANNELS and shape.head_size >= _CODE_BITS
    return bool(plain_attention and roomy and shape.kv_heads > reserved_kv_heads(shape))


def host_shape(shape: Shape, second_layer_input: Tensor) -> Shape:
    """The part of the student that is left to the teacher's weights.

    A large epsilon turns the first norms into constants, which keeps every signature the same size.
    """
    energy = float(second_layer_input.square().sum(1).median())
    width = shape.hidden - CHANNELS
    return replace(shape, hidden=width, norm_eps=4 * energy / width)


def graft(
    host: Tensors,
    host_eps: float,
    shape: Shape,
    anchor: int,
    scales: tuple[float, float],
    seed: int,
) -> tuple[Tensors, Shape]:
    """`scales` are what the second layer's norm and the final norm typically divide by."""
    width = shape.hidden - CHANNELS
    widened = (shape.hidden / width) ** 0.5  # a mean over more channels
    shape = replace(shape, norm_eps=host_eps / widened**2)
    tensors = {}
    for name, dims in shape.tensors().items():
        tensor = host[name].cpu() / (widened if "norm" in name else 1)
        gaps = [
            x
            for have, want in zip(tensor.shape[::-1], dims[::-1], strict=True)
            for x in (0, want - have)
        ]
        tensors[name] = pad(tensor, gaps)
    unit = float(host["embed.weight"].std())
    signs = (
        torch.randint(2, (shape.vocab, CHANNELS), generator=torch.Generator().manual_seed(seed))
        * 2.0
        - 1
    )
    signs[:, _ONE], signs[:, _ANCHOR : _CODE.start], signs[anchor] = 1, 0, 0
    signs[anchor, _ONE] = signs[anchor, _ANCHOR] = 1
    for table in {"embed.weight", "head.weight"} & tensors.keys():
        tensors[table][:, width:] = unit * signs
    tensors["0.attn_norm.weight"][width:] = shape.norm_eps**0.5 / unit
    tensors["1.attn_norm.weight"][width:] = scales[0] / widened / unit
    most = max(matcher.boost for matcher in _MATCHERS)
    tensors["norm.weight"][width:][_CODE] = (
        scales[1] / widened * most / (_CODE_GROWTH * unit**2 * _CODE_BITS)
    )
    for layer, wire in enumerate((_fetch, _match)):
        for number in range(2):
            head = shape.heads - reserved_kv_heads(shape) * shape.group + number
            q, k, v, o = wire(number, frequencies(shape)[0], shape.head_size)
            own, shared = (
                slice(i * shape.head_size, (i + 1) * shape.head_size)
                for i in (head, head // shape.group)
            )
            tensors[f"{layer}.q.weight"][own, width:] = q
            tensors[f"{layer}.k.weight"][shared, width:] = k
            tensors[f"{layer}.v.weight"][shared, width:] = v
            tensors[f"{layer}.o.weight"][width:, own] = o * unit
    return tensors, shape


def _blank(size: int) -> list[Tensor]:
    return [*(torch.zeros(size, CHANNELS) for _ in "qkv"), torch.zeros(CHANNELS, size)]


def _fetch(number: int, turns: Tensor, size: int) -> list[Tensor]:
    """Constant queries and keys, whose fast rotary pairs line up `number` + 1 tokens back."""
    q, k, v, o = _blank(size)
    pairs = torch.arange(_POSITION_PAIRS)
    k[pairs, _ONE] = q[pairs, _ONE] = (_POSITION_SHARPNESS * size**0.5 / _POSITION_PAIRS) ** 0.5
    v[:_BITS, _SIGNATURE] = torch.eye(_BITS)
    into = (_PREVIOUS, _BEFORE_THAT)[number]
    o[into, :_BITS] = torch.eye(_BITS)[: into.stop - into.start]
    return [_turned_back(q, turns * (number + 1)), k, v, o]


def _match(number: int, turns: Tensor, size: int) -> list[Tensor]:
    """Signatures are compared in the slowest rotary pairs, where distance hardly matters."""
    matcher, (q, k, v, o) = _MATCHERS[number], _blank(size)
    slowest_first = torch.arange(size).view(2, -1).T.flip(0).flatten()
    rest, latest, earlier = slowest_first[: 2 + _BITS + _EARLIER_BITS].split(
        [2, _BITS, _EARLIER_BITS]
    )
    full_match = _BITS + matcher.earlier * _EARLIER_BITS
    q[latest, _SIGNATURE] = k[latest, _PREVIOUS] = torch.eye(_BITS)
    q[earlier, _PREVIOUS] = matcher.earlier * torch.eye(_BITS)[:_EARLIER_BITS]
    k[earlier, _BEFORE_THAT] = torch.eye(_EARLIER_BITS)
    k[rest[0], _ANCHOR] = 4
    q[rest[0], _ONE] = matcher.threshold * full_match / 4
    v[:_CODE_BITS, _CODE] = torch.eye(_CODE_BITS)
    o[_CODE, :_CODE_BITS] = (
        torch.eye(_CODE_BITS) * _CODE_GROWTH * matcher.boost / max(m.boost for m in _MATCHERS)
    )
    sharpness = (_MATCH_SHARPNESS * size**0.5 / (_BITS + _EARLIER_BITS)) ** 0.5
    q *= (_BITS + _EARLIER_BITS) / full_match
    return [_turned_back(q * sharpness, turns * _TYPICAL_DISTANCE), k * sharpness, v, o]


def _turned_back(q: Tensor, angles: Tensor) -> Tensor:
    """Queries that RoPE brings into line with keys that far behind."""
    first, second = q.chunk(2)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos + second * sin, second * cos - first * sin])
