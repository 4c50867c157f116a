"""Builds the student from the first layer on, refitting each matrix to what it now receives.

The student's stream is steered toward the teacher's at the same depth, so every layer also makes
up for the errors of those before it. Memory holds that stream, and the rows that a layer inherits.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from distill.compute.block import (
    LazyTensors,
    Tensors,
    activate,
    embed,
    ffn_input,
    head_outputs,
    load_block,
    normalise,
    standardise,
)
from distill.compute.disk_tensors import DiskTensors
from distill.compute.fitting import Batch
from distill.families.shape import Shape
from distill.pruning.choosing.selection import Selection, head_rows
from distill.pruning.repair.experts import repair_experts
from distill.pruning.repair.inner_norms import typical_size
from distill.pruning.trace import Chunk, Trace

_LAYER_NORM_BIAS = 0.25

Picks = dict[int, dict[str, Tensor]]  # by teacher layer, the rows that are kept of each matrix
ByChunk = Callable[[Chunk], Tensor]


class Repair:
    """Puts the student's tensors in `tensors`."""

    def __init__(self, trace: Trace, student: Shape, basis: Tensor, tensors: DiskTensors) -> None:
        self._trace = trace
        self._basis = basis
        self._tensors = tensors
        self._teacher = trace.teacher.shape
        self._student = student
        self._outer = LazyTensors(trace.teacher, self._teacher.outer_tensors(), trace.device)
        tables = {name: self._outer[name] @ basis for name in self._outer if "norm" not in name}
        for name, table in tables.items():
            tensors[name] = table
        self._x = [embed(tables, chunk.tokens, chunk.attend.positions) for chunk in trace.chunks]

        # What each layer's first norm, then the final norm, typically divides by.
        self.divisors: list[float] = []
        # Norms inside a block keep the teacher's epsilon. These are the sizes of what they read.
        self._inner = replace(student, norm_eps=self._teacher.norm_eps)
        self.inner_sizes: Tensors = {}

    @torch.no_grad()
    def build(self, selections: list[Selection], done: Callable[[float], None]) -> None:
        for number, selection in enumerate(selections):
            for name, tensor in self._layer(number, selection).items():
                self._tensors[f"{number}.{name}"] = tensor
            done((number + 1) / len(selections))
        self.divisors.append(self._divisor())
        is_narrower = self._student.hidden < self._teacher.hidden
        if is_narrower and not self._student.tied:
            self._head()
        else:
            self._final_norm()

    def _layer(self, number: int, selection: Selection) -> Tensors:
        made: Tensors = {}
        entering = self._x
        self.divisors.append(self._divisor())
        normed = self._norm("attn_norm", entering, made)
        self._attention(number, selection, normed, made)
        if not self._student.shared_norm:
            normed = self._norm("ffn_norm", ffn_input(self._student, entering, self._x), made)
        if self._student.experts:
            self._x = repair_experts(self._trace, self._basis, selection, self._x, normed, made)
        else:
            self._ffn(selection, normed, made)
        return made

    def _divisor(self) -> float:
        energies = torch.cat([x.square().mean(1) for x in self._x])
        return float(energies.median() + self._student.norm_eps) ** 0.5

    def _attention(self, number: int, selection: Selection, normed: ByChunk, made: Tensors) -> None:
        teacher = self._teacher
        picks = {layer: head_rows(heads, teacher) for layer, heads in selection.heads.items()}
        qkv = self._read(picks, normed, "attn_norm", self._trace.entering, made)
        last = max(picks)
        block = load_block(self._trace.teacher, last, self._trace.device)
        made |= {name: block[name] for name in ("q_norm.weight", "k_norm.weight") if name in block}
        kv_heads = sum(map(len, selection.heads.values()))
        shape = replace(self._inner, heads=kv_heads * self._student.group, kv_heads=kv_heads)
        for name in "qk" * shape.qk_norm:
            self._measure(name, normed, made, shape.head_size)

        # It attends as this teacher layer does.
        like = last if teacher.has_free_pattern else number

        def heads(chunk: Chunk) -> Tensor:
            return head_outputs(qkv(chunk), shape, made, chunk.attend.at(like))

        self._write("o", picks, heads, partial(self._trace.attended, last), made)

    def _ffn(self, selection: Selection, normed: ByChunk, made: Tensors) -> None:
        names = ("gate", "up") if self._teacher.gated else ("up",)
        picks = {layer: dict.fromkeys(names, kept) for layer, kept in selection.neurons.items()}
        up = self._read(picks, normed, self._teacher.ffn_norm, self._trace.ffn_input, made)
        goal = partial(self._trace.entering, selection.span.stop)
        self._write("down", picks, lambda chunk: activate(up(chunk), self._student), goal, made)

    def _norm(self, name: str, stream: list[Tensor], made: Tensors) -> ByChunk:
        """Makes a plain norm: the teacher's gains go into the matrices that follow it."""
        energies = torch.cat([standardise(x, self._student).square().mean(1) for x in stream])
        gain = made[f"{name}.weight"] = energies.mean().rsqrt().repeat(self._student.hidden)
        if self._student.layer_norm:  # its output sums to zero, so this gives fits an intercept
            made[f"{name}.bias"] = torch.full_like(gain, _LAYER_NORM_BIAS)
        return lambda chunk: normalise(stream[chunk.number], self._student, made, name)

    def _read(
        self,
        picks: Picks,
        normed: ByChunk,
        norm: str,
        stream: Callable[[int, Chunk], Tensor],
        made: Tensors,
    ) -> ByChunk:
        """Fits the picked rows to give what they gave in the teacher. Returns their outputs."""
        names = list(picks[min(picks)])
        blocks = {}
        for layer, rows_of in picks.items():
            block = load_block(self._trace.teacher, layer, self._trace.device)
            blocks[layer] = {
                key: block.rows(key, rows_of.get(name))
                for key in block
                if (name := key.partition(".")[0]) in (norm, *names)
            }

        def wanted(chunk: Chunk) -> Tensor:
            inputs = [normalise(stream(n, chunk), self._teacher, blocks[n], norm) for n in blocks]
            pairs = list(zip(inputs, blocks.values(), strict=True))
            return torch.cat([x @ b[f"{name}.weight"].T for name in names for x, b in pairs], 1)

        prior = torch.cat([
            block[f"{name}.weight"] * block[f"{norm}.weight"] @ self._basis
            for name in names
            for block in blocks.values()
        ])  # fmt: skip
        prior *= (
            self._teacher.hidden / self._student.hidden
        ) ** 0.5  # A norm sets the mean square.
        weight = self._trace.fit(lambda c: (normed(c), wanted(c), c.weights), prior)
        sizes = [sum(len(rows_of[name]) for rows_of in picks.values()) for name in names]
        for name, part in zip(names, weight.split(sizes), strict=True):
            made[f"{name}.weight"] = part
            if name in self._student.biased:
                made[f"{name}.bias"] = torch.cat([b[f"{name}.bias"] for b in blocks.values()])
        biases = [made[f"{name}.bias"] for name in names if name in self._student.biased]
        bias = torch.cat(biases) if biases else None
        return lambda chunk: functional.linear(normed(chunk), weight, bias)

    def _write(self, name: str, picks: Picks, units: ByChunk, goal: ByChunk, made: Tensors) -> None:
        """Fits a matrix that takes the stream to `goal`, whose direction is all that norms read."""
        if self._student.post_norms:
            return self._write_normed(name, picks, units, goal, made)
        chunks = self._trace.chunks
        ones = int(name in self._student.biased)

        def inherited(layer: int) -> Tensor:
            whole = load_block(self._trace.teacher, layer, self._trace.device)[f"{name}.weight"]
            return whole[:, next(iter(picks[layer].values()))]

        prior = torch.cat([self._basis.T @ inherited(layer) for layer in picks], 1)

        def inputs(chunk: Chunk) -> Tensor:
            return functional.pad(units(chunk), (0, ones), value=1)

        fitted = self._trace.fit(
            partial(self._steering, inputs, goal), functional.pad(prior, (0, ones))
        )
        made[f"{name}.weight"] = fitted[:, : fitted.shape[1] - ones]
        if ones:
            made[f"{name}.bias"] = fitted[:, -1]
        self._x = [x + inputs(chunk) @ fitted.T for chunk, x in zip(chunks, self._x, strict=True)]

    def _write_normed(
        self, name: str, picks: Picks, units: ByChunk, goal: ByChunk, made: Tensors
    ) -> None:
        """Does the same through a norm. The fit holds each token's divisor at the inherited one."""
        ((layer, columns),) = picks.items()
        block = load_block(self._trace.teacher, layer, self._trace.device)
        inherited = block[f"{name}.weight"][:, next(iter(columns.values()))]
        gain = block[f"{name}_norm.weight"]

        def inputs(chunk: Chunk) -> Tensor:
            own = units(chunk)
            energy = (own @ inherited.T).square().mean(1, keepdim=True)
            return own * (energy + self._inner.norm_eps).rsqrt()

        prior = self._basis.T @ (gain[:, None] * inherited)
        fitted = self._trace.fit(partial(self._steering, inputs, goal), prior)
        gain = (gain.square() @ self._basis.square()).sqrt().clamp_min(1e-6)
        matrix = made[f"{name}.weight"] = fitted / gain[:, None]
        made[f"{name}_norm.weight"] = gain
        self._measure(name, units, made, len(matrix))
        self._x = [
            x + normalise(units(chunk) @ matrix.T, self._inner, made, f"{name}_norm")
            for chunk, x in zip(self._trace.chunks, self._x, strict=True)
        ]

    def _measure(self, name: str, inputs: ByChunk, made: Tensors, group: int) -> None:
        weights = made[f"{name}.weight"], made.get(f"{name}.bias")
        outputs = (functional.linear(inputs(chunk), *weights) for chunk in self._trace.fitting[:2])
        self.inner_sizes[f"{len(self.divisors) - 1}.{name}"] = typical_size(outputs, group)

    def _steering(self, inputs: ByChunk, goal: ByChunk, chunk: Chunk) -> Batch:
        return inputs(chunk), *chunk.steering(self._x[chunk.number], goal(chunk), self._basis)

    def _head(self) -> None:
        """An untied head can take a whole linear map to the teacher's normed state.

        The map serves every row, so it also helps the tokens that the text never has.
        """
        made: Tensors = {}
        normed = self._norm("norm", self._x, made)
        prior = self._outer["norm.weight"][:, None] * self._basis
        prior *= (self._teacher.hidden / self._student.hidden) ** 0.5
        fitted = self._trace.fit(lambda c: (normed(c), self._final_state(c), c.weights), prior)
        head = self._outer["head.weight"] @ fitted
        size = head.std() / self._tensors["embed.weight"].std().to(head.device)
        self._tensors["head.weight"] = head / size
        for name, tensor in made.items():
            self._tensors[name] = tensor * size

    def _final_state(self, chunk: Chunk) -> Tensor:
        final = self._trace.entering(self._teacher.layers, chunk)
        return normalise(final, self._teacher, self._outer, "norm")

    def _final_norm(self) -> None:
        """Fits each channel's gain, and bias, by regression on the teacher's normed state."""
        sums = self._basis.new_zeros(4, self._student.hidden)
        total = 0.0
        for chunk, x in zip(self._trace.fitting, self._x, strict=False):
            wanted = self._final_state(chunk) @ self._basis
            z = standardise(x, self._student)
            sums += chunk.weights @ torch.stack([z, wanted, z * z, z * wanted])
            total += float(chunk.weights.sum())
        z, wanted, square, product = sums / total
        centre = z * self._student.layer_norm
        gain = (product - centre * wanted) / (square - centre * z).clamp_min(1e-12)
        self._tensors["norm.weight"] = gain
        if self._student.layer_norm:
            self._tensors["norm.bias"] = wanted - gain * z
