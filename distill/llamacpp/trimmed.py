"""Runs a plain draft with logits only for common tokens, and for those in its context.

llama.cpp gives a plain model one vocabulary for input and output. So it runs a copy that has only
the common rows, and is fed vectors from the full embedding in place of tokens.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import llama_cpp
import numpy as np

from distill.families import capabilities_of
from distill.formats.gguf_file import GGUFFile
from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.llamacpp.context import BATCH, Context, Row
from distill.llamacpp.model import Model
from distill.llamacpp.residence import in_memory
from distill.llamacpp.states import as_rows
from distill.llamacpp.vectors import VectorBatch
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, fingerprint
from distill.util.privacy import private_folder

HEAD_TOKENS = "draftsmith.head_tokens"

_TABLES = ("token_embd.weight", "output.weight")
_MOST_RARE = 1024
_KEPT_ROWS = 4096  # of the embedding, since unpacking one takes a twentieth of a pass
_FEW_ROWS = 2  # More are sooner unpacked together.


def is_trimmed(file: GGUFFile, gpu_layers: int) -> bool:
    """A GPU reads the whole head in less time than the host takes to add the rare tokens."""
    return HEAD_TOKENS in file.metadata and not gpu_layers


class TrimmedContext(Context):
    def __init__(self, full: Model, size: int, threads: int, folder: Path | None = None) -> None:
        """The copy is kept in `folder`, or else in the cache. It is private: a draft may be."""
        self._common = np.array(full.file.get(HEAD_TOKENS), int)
        ids = self._common
        trimmable = capabilities_of(full.file.architecture).trimmable
        if not (trimmable and 0 <= min(ids) <= max(ids) < full.vocab_size):
            raise DistillError(f"{full.name} has an invalid {HEAD_TOKENS}. Export it again.")
        copy = _trimmed_copy(full.file, ids, folder or private_folder(cache_home() / "trimmed"))
        super().__init__(Model(copy, name=full.name), size, threads)
        self.vocab_size = full.vocab_size
        self._is_common = set(ids.tolist())
        tables = {n: in_memory(t) for n, t in full.file.tensors.items() if n in _TABLES}
        table = tables[_TABLES[0]]
        self._table = table
        self._embedded = lru_cache(_KEPT_ROWS)(lambda token: table.rows([token]).floats()[0])
        self._head = tables.get(_TABLES[1], table)
        self._rare: dict[int, int] = {}  # where each other token of the context first stands
        self._rare_rows = np.empty((_MOST_RARE, self._head.dims[1]), np.float32)
        self._vectors = VectorBatch(self._handle)

    def feed(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        """Gives logits for the whole vocabulary, with minus infinity where none was computed."""
        self._check(0, tokens, outputs)
        logits = np.full((outputs, self.vocab_size), -np.inf, np.float32)
        first = len(self.tokens[0]) + len(tokens) - outputs
        for start in range(0, len(tokens), BATCH):
            part = tokens[start : start + BATCH]
            held = len(self.tokens[0])
            # With embeddings on, every row is an output, which would slow the reading of a prompt.
            wanted = held + len(part) > first
            llama_cpp.llama_set_embeddings(self._handle, wanted)
            common = super().feed(part, len(part) * wanted)
            self._note_rare(part, held)
            if not wanted:
                continue
            hidden = as_rows(
                llama_cpp.llama_get_embeddings(self._handle), len(part), self._head.dims[1]
            )
            for position in range(max(held, first), held + len(part)):
                row = position - held
                rare = [t for t, at in self._rare.items() if at <= position]
                logits[position - first][self._common] = common[row]
                # einsum, because BLAS would wake threads that then spin against llama.cpp's.
                products = np.einsum("ij,j", self._rare_rows[: len(rare)], hidden[row])
                logits[position - first][rare] = products
        return logits

    def rewind(self, length: int, sequence: int = 0) -> None:
        super().rewind(length, sequence)
        while self._rare and next(reversed(self._rare.values())) >= length:
            self._rare.popitem()

    def _note_rare(self, tokens: Sequence[int], start: int) -> None:
        before = len(self._rare)
        for position, token in enumerate(tokens, start):
            if token not in self._is_common and len(self._rare) < _MOST_RARE:
                self._rare.setdefault(token, position)
        if (after := len(self._rare)) > before:
            self._rare_rows[before:after] = self._head.rows(list(self._rare)[before:]).floats()

    def _submit(self, rows: list[Row]) -> int:
        tokens = [row[0] for row in rows]
        if len(tokens) > _FEW_ROWS:
            vectors = self._table.rows(tokens).floats()
        else:
            vectors = np.array([self._embedded(token) for token in tokens])
        return self._vectors.process(rows, vectors, tokens=False)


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
