"""Repairs a GGUF's depth cut without torch: the FFN before each gap is refitted to stand for it."""

from dataclasses import dataclass

import numpy as np

from distill.formats.gguf_file import GGUFFile, Tensor, is_readable
from distill.formats.samples import Sample
from distill.llamacpp.bindings.quantiser import quantised
from distill.llamacpp.layers.bypass import LAYER_OUTPUTS, Bypass
from distill.llamacpp.layers.experts import Kept
from distill.llamacpp.layers.watching import Handler, Node
from distill.pruning.dropping import Dropped, gaps
from distill.pruning.texts import batches
from distill.util.progress import Advance
from distill.util.ridge import penalties

_MATRICES = ("ffn_down.weight", "ffn_down_exps.weight")
_ROWS = 2048  # are gathered for each update of the sums, which is slow for few


@dataclass(frozen=True)
class Changes:
    """Holds what is added to each matrix, as [experts, out, in]. It can be tried in the graph."""

    by_name: dict[str, np.ndarray]

    @classmethod
    def between(cls, file: GGUFFile, changed: dict[str, Tensor]) -> "Changes":
        added = {name: new.floats() - file.tensors[name].floats() for name, new in changed.items()}
        return cls({name: own.reshape(-1, *own.shape[-2:]) for name, own in added.items()})

    def handler(self, node: Node) -> Handler | None:
        return self._add if _matrix_of(node) in self.by_name else None

    def _add(self, node: Node) -> None:
        change = self.by_name[_matrix_of(node)]
        inputs, experts = _inputs_of(node)
        outputs = node.read().reshape(len(inputs), -1)
        for expert in np.unique(experts):
            outputs[experts == expert] += inputs[experts == expert] @ change[expert].T
        node.write(outputs)


class Bridges:
    """Gathers what the fits need in one reading of the text. It skips an FFN that it can't see."""

    def __init__(
        self, bypass: Bypass, dropped: Dropped, kept: Kept, samples: list[Sample], advance: Advance
    ) -> None:
        file = self._file = bypass.model.file
        found = (_Bridge.before(file, gap) for gap in gaps(dropped))
        self._bridges = list(filter(None, found))
        texts = batches(samples) if self._bridges else []
        for number, tokens in enumerate(texts):
            advance(number / len(texts), "fitting the repair")
            bypass.logits(tokens, (), kept, *self._bridges)
            for bridge in self._bridges:
                bridge.add(is_last=tokens is texts[-1])
        self._bridges = [bridge for bridge in self._bridges if bridge.tokens.any()]

    def __bool__(self) -> bool:
        return bool(self._bridges)

    def changes(self, shrinkage: float) -> Changes:
        return Changes({bridge.name: bridge.change(shrinkage) for bridge in self._bridges})

    def tensors(self, changes: Changes) -> dict[str, Tensor]:
        """Gives each matrix with its change, in the type that it had."""
        made = {}
        for bridge in self._bridges:
            old, change = self._file.tensors[bridge.name], changes.by_name[bridge.name]
            parts = zip(old.floats().reshape(change.shape) + change, bridge.energies, strict=True)
            data = np.stack([quantised(matrix, old.type, energy) for matrix, energy in parts])
            made[bridge.name] = Tensor(old.dims, old.type, data.reshape(old.data.shape))
        return made


class _Bridge:
    def __init__(self, file: GGUFFile, gap: range, name: str) -> None:
        self.name = name
        *experts, hidden, width = file.tensors[name].dims
        self.tokens = np.zeros(experts or 1, int)
        self._gap = gap
        self._gram = np.zeros((len(self.tokens), width, width), np.float32)
        self._products = np.zeros((len(self.tokens), width, hidden), np.float32)
        self._seen: dict[str, np.ndarray] = {}
        self._rows: list[tuple[np.ndarray, ...]] = []
        norm = file.tensors.get(f"blk.{gap.start - 1}.post_ffw_norm.weight")
        self._is_normed = bool(norm)
        gain = norm.floats() if norm else np.float32(file.setting("residual_scale") or 1)
        self._inverse_gain = gain / (gain**2 + 1e-4 * np.mean(gain**2) + 1e-20)

    @classmethod
    def before(cls, file: GGUFFile, gap: range) -> "_Bridge | None":
        names = (f"blk.{gap.start - 1}.{matrix}" for matrix in _MATRICES)
        name = next((name for name in names if name in file.tensors), None)
        return cls(file, gap, name) if name and is_readable(file.tensors[name].type) else None

    @property
    def energies(self) -> np.ndarray:
        return self._gram.diagonal(0, 1, 2).copy()

    def handler(self, node: Node) -> Handler | None:
        if _matrix_of(node) == self.name:
            return self._multiplied
        if node.kind in LAYER_OUTPUTS and node.layer in (self._gap.start - 1, self._gap.stop - 1):
            return self._keep
        is_gated = node.kind == "ffn_moe_weighted" and node.layer == self._gap.start - 1
        return self._keep if is_gated and "outputs" in self._seen else None

    def add(self, *, is_last: bool) -> None:
        seen, self._seen = self._seen, {}
        sides = [seen.get(f"stream-{side - 1}") for side in (self._gap.start, self._gap.stop)]
        before, after = sides
        if before is not None and after is not None and "inputs" in seen:
            self._rows += self._fitted_rows(seen, before, after)
        if self._rows and (is_last or sum(len(rows[0]) for rows in self._rows) >= _ROWS):
            inputs, errors, experts = map(np.concatenate, zip(*self._rows, strict=True))
            self._rows = []
            for expert in np.unique(experts):
                own = inputs[experts == expert]
                self._gram[expert] += own.T @ own
                self._products[expert] += own.T @ errors[experts == expert]
                self.tokens[expert] += len(own)

    def change(self, shrinkage: float) -> np.ndarray:
        changes = []
        for gram, products, tokens in zip(self._gram, self._products, self.tokens, strict=True):
            energy = gram.diagonal().copy()
            np.fill_diagonal(gram, energy + penalties(energy, tokens, shrinkage))
            changes.append(np.linalg.solve(gram, products).T)
            np.fill_diagonal(gram, energy)
        return np.stack(changes)

    def _fitted_rows(
        self, seen: dict[str, np.ndarray], before: np.ndarray, after: np.ndarray
    ) -> list[tuple[np.ndarray, ...]]:
        """A row is one token in one expert. Each token counts by its error's relative size."""
        outputs = seen["outputs"]
        if before.shape[1] != outputs.shape[1] or len(outputs) % len(before):
            return []  # It has several streams, or its experts work in a narrower one.
        gated = seen.get(f"gated-{self._gap.start - 1}", outputs)
        gates = (gated * outputs).sum(1) / (np.square(outputs).sum(1) + 1e-20)
        gates = gates.reshape(len(before), -1)
        shares = gates**2 / (np.square(gates).sum(1, keepdims=True) + 1e-20)
        if self._is_normed:
            total = gated.reshape(*gates.shape, -1).sum(1)
            gates /= np.sqrt(np.square(total).mean(1, keepdims=True) + 1e-6)
        weights = 1 / (np.linalg.norm(after, axis=1, keepdims=True) + 1e-6)
        error = (after - before) * self._inverse_gain * weights
        errors = (shares[:, :, None] * error[:, None]).reshape(len(outputs), -1)
        return [(seen["inputs"] * (gates * weights).reshape(-1, 1), errors, seen["experts"])]

    def _multiplied(self, node: Node) -> None:
        self._seen["inputs"], self._seen["experts"] = _inputs_of(node)
        self._seen["outputs"] = _rows_of(node)

    def _keep(self, node: Node) -> None:
        kind = "stream" if node.kind in LAYER_OUTPUTS else "gated"
        self._seen[f"{kind}-{node.layer}"] = _rows_of(node)


def _matrix_of(node: Node) -> str:
    """Names the weights that it multiplies. Those that are copied to a GPU get a prefix there."""
    if not ((matrix := node.source(0)) and node.source(1)):
        return ""
    return next((part for part in matrix.name.split("#") if part.startswith("blk.")), "")


def _inputs_of(node: Node) -> tuple[np.ndarray, np.ndarray]:
    """Gives a product's rows, and the expert of each."""
    inputs, experts = node.source(1), node.source(2)
    assert inputs
    rows = _rows_of(inputs)
    return rows, experts.read().ravel() if experts else np.zeros(len(rows), int)


def _rows_of(node: Node) -> np.ndarray:
    values = node.read()
    return values.reshape(-1, values.shape[-1])
