"""This circuit predicts what followed the last tokens when they were last seen.

Teachers copy from their context with heads that depend on most of their layers, so a deep cut loses
the skill, and a short training run can't bring it back. It can be written down, though, with three
heads in each of the first two layers and a few channels added to the stream:

    embedding  gives each token a random signature, and a random code for the head to match
    layer 0    fetches the signatures of the three tokens before
    layer 1    attends to where those match the latest one, two and three tokens, and outputs the
               code of the token there

The result is an ordinary model, and training goes on to tune these weights like any others.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from distill.compute.attention import frequencies
from distill.families.shape import Shape
from distill.formats.samples import Sample
from distill.pruning.shapes import CHANNELS, CODE_BITS, reserved_kv_heads

_BITS = (14, 10, 6)  # of the signature that are compared: for the latest token, then further back

# The added channels. The first 64 are fetched and matched; the code lives in the last 64.
_ONE, _ANCHOR, _PEAK = range(_BITS[0], _BITS[0] + 3)
_SIGNATURES = (0, *accumulate(_BITS[:-1], initial=32))  # where each starts, by how far back it is
_CODE = slice(64, CHANNELS)

_POSITION_PAIRS = 10
_POSITION_SHARPNESS = 80.0
_MATCH_SHARPNESS = 40.0
_TYPICAL_DISTANCE = 300  # Matches are best this many tokens back.
_MOST_TURN = 0.7  # Within this angle, close matches are still good.
_CODE_GROWTH = 30 / 7  # for each unit of boost: the fetched code must drown out the token's own


@dataclass(frozen=True)
class _Matcher:
    threshold: float  # the share of a full match below which attention rests on the anchor
    boost: float  # added to the copied token's logit


_MATCHERS = (_Matcher(0.96, 4.5), _Matcher(0.9, 4), _Matcher(0.86, 2.5))  # of 1, 2 and 3 tokens


def anchor_token(samples: list[Sample]) -> int | None:
    """Finds a template token, in every sample and hardly ever written, for attention to rest on."""
    everywhere = set.intersection(*(set(sample["token"][1:].tolist()) for sample in samples))
    tokens = np.concatenate([sample["token"][1:] for sample in samples])
    written = np.concatenate([sample["role"][:-1] > 0 for sample in samples])
    given = [token for token in sorted(everywhere) if written[tokens == token].mean() < 0.05]
    return max(given, key=lambda token: int((tokens == token).sum()), default=None)


def output_channels(shape: Shape) -> list[int]:
    return [shape.hidden - CODE_BITS, shape.hidden]


def host_shape(shape: Shape, second_layer_inputs: Iterable[Tensor]) -> Shape:
    """Gives the part of the student that is left to the teacher's weights.

    A large epsilon turns the first norms into constants, which keeps every signature the same size.
    """
    energy = float(torch.cat([x.square().sum(1) for x in second_layer_inputs]).median())
    width = shape.hidden - CHANNELS
    return replace(shape, hidden=width, norm_eps=4 * energy / width)


def graft(
    host: Mapping[str, Tensor],
    host_eps: float,
    shape: Shape,
    anchor: int,
    divisors: list[float],
    seed: int,
) -> tuple[Callable[[str], Tensor], Shape]:
    """`divisors` are what each layer's first norm, then the final norm, typically divides by."""
    width = shape.hidden - CHANNELS
    diluted = (width / shape.hidden) ** 0.5  # norms now take their mean over more channels
    shape = replace(shape, norm_eps=host_eps * diluted**2)
    dims = shape.tensors()

    def padded(name: str) -> Tensor:
        whole = torch.zeros(dims[name])
        if (part := host.get(name)) is not None:
            whole[tuple(map(slice, part.shape))] = part * diluted if "norm" in name else part
        return whole

    first_blocks = [f"{layer}.{name}" for layer in (0, 1) for name in shape.block_tensors()]
    tensors = {name: padded(name) for name in (*shape.outer_tensors(), *first_blocks)}
    unit = float(host["embed.weight"].std())  # so that quantisation treats all channels alike
    for table in {"embed.weight", "head.weight"} & tensors.keys():
        tensors[table][:, width:] = unit * _token_bits(shape.vocab, anchor, seed)
    tensors["0.attn_norm.weight"][width:] = shape.norm_eps**0.5 / unit
    tensors["1.attn_norm.weight"][width:] = divisors[1] * diluted / unit
    logit_of_a_match = _CODE_GROWTH * unit**2 * CODE_BITS / (divisors[-1] * diluted)
    tensors["norm.weight"][width:][_CODE] = 1 / logit_of_a_match
    first_head = shape.heads - reserved_kv_heads(shape) * shape.group
    size = shape.head_size
    for layer, wire in enumerate((_fetch, _match)):
        for number, head in enumerate(range(first_head, first_head + len(_MATCHERS))):
            q, k, v, o = wire(number, frequencies(shape)[0], size)
            own, shared = (slice(i * size, (i + 1) * size) for i in (head, head // shape.group))
            tensors[f"{layer}.q.weight"][own, width:] = q
            tensors[f"{layer}.k.weight"][shared, width:] = k
            tensors[f"{layer}.v.weight"][shared, width:] = v
            tensors[f"{layer}.o.weight"][width:, own] = o * unit
    return lambda name: tensors[name] if name in tensors else padded(name), shape


def _token_bits(vocab_size: int, anchor: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, (vocab_size, CHANNELS), generator=generator) * 2.0 - 1
    bits[:, _ANCHOR : _CODE.start] = bits[anchor] = 0
    bits[:, _ONE] = bits[anchor, _ANCHOR] = 1
    bits[:, _PEAK] = 8 / 7  # Q4_0 spans -8 to 7 of its block's peak; this makes both signs exact
    return bits


def _blank(size: int) -> list[Tensor]:
    return [*(torch.zeros(size, CHANNELS) for _ in "qkv"), torch.zeros(CHANNELS, size)]


def _fetch(number: int, turns: Tensor, size: int) -> list[Tensor]:
    """Wires constant queries and keys, whose fast rotary pairs line up `number` + 1 tokens back."""
    q, k, v, o = _blank(size)
    pairs = torch.arange(_POSITION_PAIRS)
    k[pairs, _ONE] = q[pairs, _ONE] = (_POSITION_SHARPNESS * size**0.5 / _POSITION_PAIRS) ** 0.5
    # Anchors attend to anchors, which have no signature: a fetched one would shift the thresholds.
    k[-1, _ANCHOR] = q[-1, _ANCHOR] = (_POSITION_SHARPNESS * size**0.5) ** 0.5
    own = torch.arange(_BITS[0])
    fetched = torch.arange(_BITS[number])
    v[own, own] = o[_SIGNATURES[number + 1] + fetched, fetched] = 1
    return [_turned_back(q, turns * (number + 1)), k, v, o]


def _match(number: int, turns: Tensor, size: int) -> list[Tensor]:
    """Signatures are compared in the slowest rotary pairs, where distance hardly matters."""
    matcher = _MATCHERS[number]
    (q, k, v, o) = _blank(size)
    slowest_first = torch.arange(size).view(2, -1).T.flip(0).flatten()
    rest, *places = slowest_first[: 2 + sum(_BITS)].split([2, *_BITS])
    for back, place in enumerate(places):
        bits = torch.arange(len(place))
        q[place, _SIGNATURES[back] + bits] = float(back <= number)
        k[place, _SIGNATURES[back + 1] + bits] = 1
    full_match = sum(_BITS[: number + 1])
    k[rest[0], _ANCHOR] = 4
    q[rest[0], _ONE] = matcher.threshold * full_match / 4
    v[:CODE_BITS, _CODE] = torch.eye(CODE_BITS)
    o[_CODE, :CODE_BITS] = torch.eye(CODE_BITS) * _CODE_GROWTH * matcher.boost
    sharpness = (_MATCH_SHARPNESS * size**0.5 / sum(_BITS)) ** 0.5
    q *= sum(_BITS) / full_match
    aim = (turns * _TYPICAL_DISTANCE).clamp_max(_MOST_TURN)
    return [_turned_back(q * sharpness, aim), k * sharpness, v, o]


def _turned_back(q: Tensor, angles: Tensor) -> Tensor:
    """Gives queries that RoPE brings into line with keys that far behind."""
    first, second = q.chunk(2)
    cos = angles.cos()[:, None]
    sin = angles.sin()[:, None]
    return torch.cat([first * cos + second * sin, second * cos - first * sin])
