"""Builds the student from the first layer on, refitting each matrix to what it now receives.

The student's stream is steered toward the teacher's at the same depth, so every layer also makes
up for the errors of those before it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from distill.compute.block import (
    Tensors,
    activate,
    embed,
    head_outputs,
    load_block,
    normalise,
    standardise,
)
from distill.prune.choice import Choice
from distill.prune.ridge import Ridge
from distill.prune.trace import Trace
from distill.shape import Shape

_LAYER_NORM_BIAS = 0.25


class Repair:
    def __init__(self, trace: Trace, outer: Tensors, student: Shape, basis: Tensor) -> None:
        self._trace, self._outer, self._basis = trace, outer, basis
        self._teacher, self._student = trace.teacher.shape, student
        tables = [
            name for name in ("embed.weight", "positions.weight", "head.weight") if name in outer
        ]
        self.tensors: Tensors = {name: outer[name] @ basis for name in tables}
        self._x = embed(self.tensors, trace.text.tokens, trace.text.positions)

        # What each layer's first norm, then the final norm, typically divides by.
        self.divisors: list[float] = []

    @torch.no_grad()
    def build(self, choices: list[Choice], done: Callable[[float], None]) -> Tensors:
        for number, choice in enumerate(choices):
            self.tensors |= {f"{number}.{name}": t for name, t in self._layer(choice).items()}
            done((number + 1) / len(choices))
        self.divisors.append(self._divisor())
        self._final_norm()
        return self.tensors

    def _layer(self, choice: Choice) -> Tensors:
        made: Tensors = {}
        entering = self._x
        self.divisors.append(self._divisor())
        reader = self._reader("attn_norm", made)
        self._attention(choice, reader, made)
        if not self._student.shared_norm:
            reader = self._reader("ffn_norm", made, entering if self._student.parallel else None)
        self._ffn(choice, reader, made)
        return made

    def _divisor(self) -> float:
        return float(self._x.square().mean(1).median() + self._student.norm_eps) ** 0.5

    def _attention(self, choice: Choice, reader: Ridge, made: Tensors) -> None:
        teacher, size = self._teacher, self._teacher.head_size

        def rows(heads: Tensor) -> Tensor:
            return (heads.flatten()[:, None] * size + torch.arange(size)).flatten()

        picks = {
            layer: {"q": rows(heads), **dict.fromkeys("kv", rows(heads[:, 0] // teacher.group))}
            for layer, heads in choice.heads.items()
        }
        qkv, output_prior, block = self._read(
            picks, reader, "attn_norm", self._trace.entering, "o", made
        )
        made |= {name: block[name] for name in ("q_norm.weight", "k_norm.weight") if name in block}
        kv_heads = sum(map(len, choice.heads.values()))
        shape = replace(self._student, heads=kv_heads * self._student.group, kv_heads=kv_heads)
        heads = self._trace.text.map(lambda x, attend: head_outputs(x, shape, made, attend), qkv)
        self._write("o", heads, self._trace.attended(max(choice.heads)), output_prior, made)

    def _ffn(self, choice: Choice, reader: Ridge, made: Tensors) -> None:
        names = ("gate", "up") if self._teacher.gated else ("up",)
        picks = {layer: dict.fromkeys(names, kept) for layer, kept in choice.neurons.items()}
        norm = "attn_norm" if self._teacher.shared_norm else "ffn_norm"
        up, output_prior, _ = self._read(picks, reader, norm, self._trace.ffn_input, "down", made)
        goal = self._trace.entering(choice.span.stop)
        self._write("down", activate(up, self._student), goal, output_prior, made)

    def _reader(self, norm: str, made: Tensors, x: Tensor | None = None) -> Ridge:
        """Makes a plain norm: the teacher's gains go into the matrices that follow it."""
        z = standardise(self._x if x is None else x, self._student)
        made[f"{norm}.weight"] = z.square().mean().rsqrt().repeat(z.shape[1])
        z = z * made[f"{norm}.weight"]
        if self._student.layer_norm:  # z sums to zero, so this gives every fit an intercept
            made[f"{norm}.bias"] = torch.full_like(z[0], _LAYER_NORM_BIAS)
            z = z + _LAYER_NORM_BIAS
        return Ridge(z, self._trace.text.weights)

    def _read(
        self,
        picks: dict[int, dict[str, Tensor]],
        reader: Ridge,
        norm: str,
        stream: Callable[[int], Tensor],
        writer: str,
        made: Tensors,
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Fits the picked rows to give what they gave in the teacher.

        Returns their outputs side by side, the matching columns of `writer`, and the last block.
        """
        parts: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {}
        columns = []
        for layer, rows_of in picks.items():
            block = load_block(self._trace.teacher, layer, self._basis.device)
            inputs = normalise(stream(layer), self._teacher, block, norm)
            for name, rows in rows_of.items():
                weight = block[f"{name}.weight"][rows]
                bias = block[f"{name}.bias"][rows] if f"{name}.bias" in block else weight[:, 0] * 0
                prior = weight * block[f"{norm}.weight"] @ self._basis
                parts.setdefault(name, []).append((inputs @ weight.T, prior, bias))
            columns.append(block[f"{writer}.weight"][:, next(iter(rows_of.values()))])
        outputs = []
        for name, pieces in parts.items():
            wanted, priors, biases = zip(*pieces, strict=True)
            made[f"{name}.weight"] = reader.fit(torch.cat(wanted, 1), torch.cat(priors))
            if name in self._student.biased:
                made[f"{name}.bias"] = torch.cat(biases)
            outputs.append(torch.addmm(torch.cat(biases), reader.inputs, made[f"{name}.weight"].T))
        return torch.cat(outputs, 1), self._basis.T @ torch.cat(columns, 1), block

    def _write(self, name: str, units: Tensor, goal: Tensor, prior: Tensor, made: Tensors) -> None:
        """Fits a matrix that takes the stream to `goal`, whose direction is all that norms read."""
        weights = self._trace.text.weights / goal.square().sum(1).clamp_min(1e-12)
        missing = goal @ self._basis - self._x
        if name in self._student.biased:
            ones = units.new_ones(len(units), 1)
            fitted = Ridge(torch.cat([units, ones], 1), weights).fit(
                missing, torch.cat([prior, prior[:, :1] * 0], 1)
            )
            made[f"{name}.weight"], made[f"{name}.bias"] = fitted[:, :-1], fitted[:, -1]
        else:
            made[f"{name}.weight"] = Ridge(units, weights).fit(missing, prior)
        self._x = self._x + torch.nn.functional.linear(
            units, made[f"{name}.weight"], made.get(f"{name}.bias")
        )

    def _final_norm(self) -> None:
        final = self._trace.entering(self._teacher.layers)
        wanted = normalise(final, self._teacher, self._outer, "norm") @ self._basis
        z, weights = standardise(self._x, self._student), self._trace.text.weights[:, None]

        def mean(x: Tensor) -> Tensor:
            return (x * weights).sum(0) / weights.sum()

        centred = z - mean(z) if self._student.layer_norm else z
        gain = self.tensors["norm.weight"] = mean(centred * wanted) / mean(
            centred.square()
        ).clamp_min(1e-12)
        if self._student.layer_norm:
            self.tensors["norm.bias"] = mean(wanted - gain * z)
