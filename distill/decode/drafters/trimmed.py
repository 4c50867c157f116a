"""Runs a plain draft with logits only for common tokens, and for those in its context.

llama.cpp gives a plain model one vocabulary for input and output. So it runs a copy that has only
the common rows, and is fed vectors from the full embedding in place of tokens.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from distill.decode.drafters.rare import RareTokens
from distill.families import capabilities_of
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.llamacpp.contexts.draft import DraftSlot, open_draft
from distill.llamacpp.contexts.passes import Kind, Output, Passes
from distill.llamacpp.contexts.slot import Slot
from distill.llamacpp.model import HEAD_TOKENS, Model
from distill.llamacpp.residence import in_memory
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, fingerprint
from distill.util.privacy import private_folder

_TABLES = ("token_embd.weight", "output.weight")
_VECTORS_ONLY = Kind(tokens=False)
_KEPT_ROWS = 4096  # of the embedding, since unpacking one takes a twentieth of a pass
_FEW_ROWS = 2  # More are sooner unpacked together.


def is_trimmed(file: GGUFFile, gpu_layers: int) -> bool:
    """A GPU reads the whole head in less time than the host takes to add the rare tokens."""
    return HEAD_TOKENS in file.metadata and not gpu_layers


def open_trimmed(
    full: Model, size: int, threads: int, count: int, folder: Path | None
) -> list[DraftSlot]:
    """The copy is kept in `folder`, or else in the cache. It is private, since a draft may be."""
    ids = np.array(full.file.get(HEAD_TOKENS), int)
    trimmable = capabilities_of(full.file.architecture).trimmable
    if not (trimmable and 0 <= min(ids) <= max(ids) < full.vocab_size):
        raise DistillError(f"{full.name} has an invalid {HEAD_TOKENS}. Export it again.")
    folder = folder or private_folder(cache_home() / "trimmed")
    copy = Model(_trimmed_copy(full.file, ids, folder), name=full.name)
    slots = [draft.slot for draft in open_draft(copy, size, threads, count)]
    taps = slots[0].context.taps
    taps.watch([taps.final])
    tables = _Tables(full, ids)
    return [_TrimmedSlot(slot, tables) for slot in slots]


class _Tables:
    def __init__(self, full: Model, common: np.ndarray) -> None:
        tables = {n: in_memory(t) for n, t in full.file.tensors.items() if n in _TABLES}
        table = self._table = tables[_TABLES[0]]
        self._embedded = lru_cache(_KEPT_ROWS)(lambda token: table.rows([token]).floats()[0])
        self.head = tables.get(_TABLES[1], table)
        self._logit_scale = full.file.get(f"{full.file.architecture}.logit_scale") or 1
        self.common = common
        self.vocab_size = full.vocab_size

    def head_rows(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        return self.head.rows(tokens).floats() / self._logit_scale

    def vectors(self, tokens: Sequence[int]) -> np.ndarray:
        if len(tokens) > _FEW_ROWS:
            return self._table.rows(tokens).floats()
        return np.array([self._embedded(token) for token in tokens])


class _TrimmedSlot(DraftSlot):
    def __init__(self, slot: Slot, tables: _Tables) -> None:
        super().__init__(slot)
        self.vocab_size = tables.vocab_size
        self._tables = tables
        self._rare = RareTokens(tables.common, tables.head.dims[1], tables.head_rows)

    def read(
        self,
        tokens: Sequence[int],
        outputs: int = 1,
        vectors: np.ndarray | None = None,
        kind: Kind = _VECTORS_ONLY,
    ) -> Passes[Output]:
        """Gives logits for the whole vocabulary, with minus infinity where none was computed."""
        slot = self.slot
        taps = slot.context.taps
        slot.check(tokens, outputs, kind)
        self._rare.note(tokens, len(slot.tokens))
        logits = np.full((outputs, self.vocab_size), -np.inf, np.float32)
        first = len(slot.tokens) + len(tokens) - outputs
        for start in range(0, len(tokens), slot.context.capacity):
            part = tokens[start : start + slot.context.capacity]
            held = len(slot.tokens)
            # The hidden states come only if every row is an output, which would slow a prompt.
            wanted = held + len(part) > first
            given = yield from slot.read(part, len(part) * wanted, self._tables.vectors(part), kind)
            if not wanted:
                continue
            hidden = taps.rows(taps.final, given.rows)
            for position in range(max(held, first), held + len(part)):
                row = position - held
                logits[position - first][self._tables.common] = given.logits[row]
                self._rare.score(hidden[row], position, logits[position - first])
        return Output(logits, slice(0, 0))


def _trimmed_copy(file: GGUFFile, common: np.ndarray, folder: Path) -> Path:
    path = folder / f"{digest(fingerprint(file.parts), common.tolist())}.gguf"
    if not path.exists():
        tables = {name: t.rows(common) for name, t in file.tensors.items() if name in _TABLES}
        tensors = {
            name: LazyTensor(tensor.dims, tensor.type, partial(np.asarray, tensor.data))
            for name, tensor in (file.tensors | tables).items()
        }
        dropped = ("tokenizer.", HEAD_TOKENS)
        metadata = {key: v for key, v in file.metadata.items() if not key.startswith(dropped)}
        metadata |= blank_vocabulary(file.architecture, len(common))
        with atomic(path, private=True) as scratch:
            write_gguf(scratch, file.architecture, metadata, tensors)
    return path
