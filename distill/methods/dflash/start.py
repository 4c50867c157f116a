"""A DSpark draft starts as the best linear guess, laid out for training to refine.

A block gets the target's states only through attention. So the first layer fetches the last of
them, and one of its heads averages the block, which tells each mask its place and its anchor. The
second layer copies: it finds where the text was in a like state, and adds what the target then
expected. The Markov head starts as the linear guess from a token alone.

One channel is a flag. It is positive in the context, and negative in the block.
"""

import numpy as np
import torch
from torch import Tensor

from distill.compute.attention import frequencies
from distill.compute.block import Tensors
from distill.compute.fitting import fit
from distill.methods.basis import Basis, Noise, basis_for, noise_for, slow_pairs, still_channels
from distill.methods.dflash.layout import BlockShape
from distill.methods.method import Materials
from distill.models.weights import Read

_BLOCK_FLAG = 4.0
_QUERY_SIZE = 0.5  # in each channel
_IN_EMBEDDING = 0.5  # of what the anchor's token foretells
_IN_MARKOV = 0.7
_COPIED = 0.7  # of the state that is found
_LEAST_GAIN = 0.1

# The first layer's scores are a cosine of the distance. It falls all through the window.
_TURN = 0.09  # radians a token
_PHASE = 0.6
_SHARPNESS = 80.0
_FIRM = 30.0  # These queries and keys are so large that training's noise does not move them.


def first_weights(shape: BlockShape, draft_ids: np.ndarray, materials: Materials) -> Read:
    width = shape.hidden
    still = still_channels(shape)
    basis = basis_for(shape, len(still) - 1, materials, flagged=True)
    flag = width - len(still)
    noise = noise_for(materials)

    embedded = basis.table[basis.tokens]
    queries = torch.cat([embedded, basis.states], 1) @ basis.query.T
    shrink = _QUERY_SIZE / queries.std().clamp_min(1e-6)
    wanted = torch.cat([basis.next_states[:, : flag + 1], shrink * queries], 1)
    markov_embed, markov = _markov(basis, wanted[:, :flag], shape.rank)
    wanted[:, :flag] -= markov_embed[basis.tokens] @ markov.T

    from_token = fit(torch.cat([embedded, basis.states], 1), basis.next_states)[:, :width]
    from_token = torch.cat(
        [_IN_EMBEDDING * from_token[: flag + 1], shrink * basis.query[:, :width]]
    )
    embed = (basis.table - embedded.mean(0)) @ from_token.T
    embed[shape.mask] = 0.2 * width**0.5 * noise(1, width)[0]
    embed[:, flag] = wanted[:, flag] = -_BLOCK_FLAG
    from_state = fit(basis.states, wanted - embed[basis.tokens])

    tensors: Tensors = {
        n: torch.ones(dims) for n, dims in shape.tensors().items() if len(dims) == 1
    }
    sharpness = float(queries.norm(dim=1).median() * basis.states[:, flag:].norm(dim=1).median())
    layers = _fetching(shape, from_state, flag, noise), _copying(shape, sharpness, flag, noise)
    for number, layer in enumerate(layers):
        layer |= {name: noise(shape.ffn, width) for name in ("gate", "up")}
        layer["down"] = 0.1 * noise(width, shape.ffn)
        tensors |= {f"{number}.{name}.weight": weight for name, weight in layer.items()}
    head = basis.head[draft_ids]
    tensors |= {
        "embed.weight": embed,
        "fc.weight": basis.fc * basis.gain,
        "head.weight": head,
        "markov_embed.weight": markov_embed,
        "markov_head.weight": head[:, :flag] @ markov / _size(wanted),
        "confidence.weight": torch.zeros(1, width + shape.rank),
        "confidence.bias": torch.zeros(1),
    }
    return lambda name: tensors[name].cpu().numpy()


def _size(rows: Tensor) -> Tensor:
    return rows.square().mean().sqrt()


def _markov(basis: Basis, contents: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Gives a row for each token, and the map from those to what the token foretells."""
    table = basis.table - basis.table[basis.tokens].mean(0)
    inputs = torch.cat([table[basis.tokens], basis.states], 1)
    foretells = fit(inputs, contents)[:, : table.shape[1]]
    left, gains, right = torch.linalg.svd(foretells.cpu(), full_matrices=False)
    kept = (left * gains)[:, :rank].to(table.device)
    return table @ right[:rank].T.to(table.device), _IN_MARKOV * kept


def _fetching(shape: BlockShape, from_state: Tensor, flag: int, noise: Noise) -> Tensors:
    size, width = shape.head_size, shape.hidden
    q, k = (0.1 * noise(shape.heads * size, width).view(-1, size, width) for _ in "qk")
    pair = int((frequencies(shape)[0] / _TURN).log().abs().argmin())
    k[:-1, pair, flag] = _FIRM
    q[:-1, pair, flag] = -_FIRM * np.cos(_PHASE)
    q[:-1, pair + size // 2, flag] = -_FIRM * np.sin(_PHASE)
    q[-1, -1, flag] = k[-1, -1, flag] = _FIRM
    fetched = (shape.heads - 1) * size
    left, gains, right = (x.to(q.device) for x in torch.linalg.svd(from_state.cpu()))
    v = torch.cat([right[:fetched], noise(size, width)])
    o = torch.cat([(left * gains.clamp_min(_LEAST_GAIN))[:, :fetched], 0.1 * noise(width, size)], 1)
    o[flag] = 0
    return _attention(q, k, v, o, _SHARPNESS)


def _copying(shape: BlockShape, sharpness: float, flag: int, noise: Noise) -> Tensors:
    """Every head has the same query, and fetches its own part of the state."""
    size, width = shape.head_size, shape.hidden
    q, k = (0.1 * noise(shape.heads * size, width).view(-1, size, width) for _ in "qk")
    still = still_channels(shape)
    q[:, still, torch.arange(flag, width)] = k[:, still, torch.arange(flag, width)] = 1
    # The block's own rows would match best of all, so the flag must count against them.
    q[:, still[0], flag], k[:, still[0], flag] = -0.7, 2.5
    q[:, slow_pairs(shape), flag], k[:, slow_pairs(shape), flag] = -0.14, 0.8
    v = torch.eye(shape.heads * size, width, device=q.device)
    o = _COPIED * v.T.clone()
    o[0] = o[flag:] = 0  # The first channel has the mean.
    return _attention(q, k, v, o, sharpness)


def _attention(q: Tensor, k: Tensor, v: Tensor, o: Tensor, sharpness: float) -> Tensors:
    """Queries and keys are normalised, so a score is their cosine times the `sharpness`."""
    size = q.shape[1]
    gain = torch.full((size,), (sharpness / size**0.5) ** 0.5)
    return {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v, "o": o} | dict.fromkeys(
        ("q_norm", "k_norm"), gain
    )
