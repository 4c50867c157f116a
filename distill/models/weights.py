"""Reads a model's tensors by name, one at a time, from safetensors shards or a GGUF."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from distill.families import capabilities_of, folder_family, gguf_family
from distill.families.family import Config, Family
from distill.families.llama import LLAMA
from distill.families.metadata import ROPE_DIVISORS, active_shape, read_metadata
from distill.families.shape import DRAFT_IDS, MOST_LAYERS, TABLES, HeadShape
from distill.formats.gguf_file import GGUFFile, Tensor, is_gguf, is_piece, is_readable
from distill.formats.safetensors_file import EMBEDDING, HEAD, has_safetensors, map_shards
from distill.llamacpp.contexts.states import Outline, outline_of
from distill.models.checkpoint import language_tensors, quantised_by
from distill.models.licence import read_licence
from distill.models.locating import how_to_convert, locate, locate_config
from distill.util.errors import DistillError, Unsupported
from distill.util.files import read_json, require_fetched

NO_CUT = "Drop --size, and distill run makes its draft in another way, or give a --student."
NO_TUNING = "It can still be a --draft as it is."

Read = Callable[[str], np.ndarray]


class Weights:
    """Opening needs only the config; tensors are checked and mapped when first asked for."""

    opaque = ""  # why it can't be taken apart, if so

    def __init__(self, path: Path, name: str | None = None, head: Family | None = None) -> None:
        """A head opens only if its family is given, as `head`."""
        self.path = path
        self.name = name or str(path)
        self.gguf = open_gguf(path) if path.is_file() else None
        try:
            if self.gguf:
                self.family = head or gguf_family(self.gguf.architecture)
                self.shape = read_metadata(self.family, self.gguf)
                _require_readable(self.gguf)
            else:
                config = _read_config(path)
                if is_head(config) and not head:
                    raise DistillError("it is only a head. Give a whole language model.")
                self.family = head or folder_family(str(config.get("model_type")))
                _require_unquantised(config)
                self.shape = self.family.read_config(config)
                if self.shape.tied and _has_own_head(path):
                    self.shape = replace(self.shape, tied=False)
            if not 0 < self.shape.layers <= MOST_LAYERS:
                raise DistillError(
                    f"it has {self.shape.layers} layers; the limit is {MOST_LAYERS}."
                )
            self._dims = self.shape.tensors()
        except Unsupported as error:
            fix = how_to_convert(self.name, head=bool(head))
            if self.gguf:
                fix = NO_TUNING if head else NO_CUT
            raise Unsupported(f"{self.name} can't be used: {error} {fix}") from None
        except DistillError as error:
            raise type(error)(f"{self.name} can't be used: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise DistillError(
                f"{self.name} has a missing or invalid setting ({error}). Download it again."
            ) from None
        layout = self.family.gguf_tensors if self.gguf else self.family.hf_tensors
        self._stored = {part: stored for stored in layout(self.shape) for part in stored.parts}

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Reads one of `shape.tensors()`, or those `rows` of it, as float32."""
        stored = self._stored[name]
        tensor = self._tensors[stored.name].as_matrix()
        places = stored.rows_of(name, self._dims)
        places = places if rows is None else places[rows]
        if stored.transposed:
            return np.ascontiguousarray(tensor.floats().T[places])
        return stored.unscaled(tensor.floats(places))

    def stored(self, name: str) -> Tensor:
        """Gives the file's own tensor that holds one of `shape.tensors()`."""
        return self._tensors[self._stored[name].name]

    def draft_ids(self) -> np.ndarray:
        """Gives the token that each output row of a head stands for."""
        assert isinstance(self.shape, HeadShape)
        found = (self.gguf.tensors if self.gguf else map_shards(self.path)).get(DRAFT_IDS)
        rows = self.shape.draft_vocab
        if not found and rows == self.shape.vocab:
            return np.arange(rows)
        if not found or (found.type, found.dims) != (GGMLQuantizationType.I64, (rows,)):
            raise DistillError(f"{self.name} has no valid {DRAFT_IDS}. Download it again.")
        ids = found.data.view("<i8") + (0 if self.gguf else np.arange(rows))
        if ids.min() < 0 or ids.max() >= self.shape.vocab:
            raise DistillError(f"{self.name} has no valid {DRAFT_IDS}. Download it again.")
        return ids

    def table(self, name: str) -> np.ndarray:
        """Reads one of the `TABLES` with no multiplier, as llama.cpp lends it to a head."""
        name = "embed.weight" if self.shape.tied else name
        return (self.gguf.tensors[TABLES[name]] if self.gguf else self.stored(name)).floats()

    def require_known_tensors(self) -> None:
        """A head's forward pass must account for every tensor that llama.cpp's would."""
        found = {*(self.gguf.tensors if self.gguf else language_tensors(self.path))}
        known = {stored.name for stored in self._stored.values()}
        unused = {DRAFT_IDS, "t2d", ROPE_DIVISORS}
        other = sorted(n for n in found - known if n.removeprefix("model.") not in unused)
        if other := [name for name in other if not re.search("embed_tokens|verifier_", name)]:
            fix = NO_TUNING if self.gguf else how_to_convert(self.name, head=True)
            raise Unsupported(f"{self.name} has {other[0]}, which we can't read. {fix}")

    def fetch(self) -> bool:
        """Fetches and checks the tensors, and says whether they belie a config that says "tied"."""
        locate(self.name)
        self.verify()
        return self.shape.tied and not self.gguf and _has_own_head(self.path)

    @property
    def has_readable_tables(self) -> bool:
        return True

    @property
    def missing_bytes(self) -> int:
        """Says how much is still to be fetched, at 16 bits a weight."""
        if self.gguf:
            return 0
        here = sum(file.stat().st_size for file in self.path.glob("*.safetensors"))
        return max(2 * self.shape.parameters - here, 0)

    def verify(self) -> None:
        """Raises unless every tensor is there, whole and of the right shape."""
        _ = self._tensors

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        if not (self.gguf or has_safetensors(self.path)):
            fix = how_to_convert(self.name, head=isinstance(self.shape, HeadShape), pickled=True)
            raise DistillError(
                f"{self.name} has no .safetensors weights, and pickled ones are never loaded. {fix}"
            )
        found = self.gguf.tensors if self.gguf else language_tensors(self.path)
        tensors = {}
        for stored in self._stored.values():
            # Checkpoints of a bare base model lack the outermost prefix.
            tensor = found.get(stored.name) or found.get(stored.name.partition(".")[2])
            if self.shape.tied and stored.parts == ("embed.weight",):
                tensor = tensor or found.get(HEAD)  # Either name may be the one that was saved.
            if (
                not tensor
                or tensor.type == GGMLQuantizationType.I64
                or tensor.dims != stored.dims(self._dims)
            ):
                raise DistillError(
                    f"{self.name} has no float tensor {stored.name} of shape "
                    f"{stored.dims(self._dims)}, which its config calls for. Download it again."
                )
            tensors[stored.name] = tensor
        return tensors


def open_model(model: str | Path) -> Weights:
    """Opens a model that writes text on its own. No weights are fetched."""
    return Weights(locate_config(model), str(model))


class OpaqueModel(Weights):
    """We can run this GGUF, and read the outer tensors that a head starts from.

    Its shape is that of a plain model with as much work a token.
    """

    def __init__(self, path: Path, name: str, reason: str) -> None:
        self.path = path
        self.name = name
        self.opaque = reason
        self.gguf = file = open_gguf(path)
        self.family = replace(
            LLAMA, name=file.architecture, capabilities=capabilities_of(file.architecture)
        )
        self.shape = active_shape(file)

    def read(self, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        assert self.gguf
        if name in TABLES:
            return self.gguf.tensors[TABLES[name]].floats(rows)
        assert name == "norm.weight"
        norm = self.gguf.tensors.get("output_norm.weight")
        # Some architectures multiply by this and some divide, but all of them shrink the logits.
        scale = self.gguf.setting("logit_scale") or 1
        gain = norm.floats() if norm else np.ones(self.shape.hidden, np.float32)
        return gain * np.float32(min(scale, 1 / scale))

    @property
    def has_readable_tables(self) -> bool:
        assert self.gguf
        tables = filter(None, map(self.gguf.tensors.get, TABLES.values()))
        return all(is_readable(t.type) and t.dims[1] == self.shape.hidden for t in tables)

    def verify(self) -> None:
        pass


def open_teacher(model: str | Path) -> Weights:
    try:
        return open_model(model)
    except Unsupported as error:
        if (path := locate_config(model)).is_dir():
            raise
        with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            return OpaqueModel(path, str(model), str(error))
        raise


def open_gguf(path: Path) -> GGUFFile:
    if not (is_gguf(path) or is_piece(path)):
        require_fetched(path)
        raise DistillError(
            f"{path} is not a GGUF. Give a GGUF file, a transformers folder or a hub id."
        )
    return GGUFFile(path)


def is_whole(model: Path, head: Family | None = None) -> bool:
    try:
        if model.is_dir():
            Weights(model, head=head).verify()
        else:
            open_gguf(model)
    except (DistillError, OSError):
        return False
    return True


def outline(model: Path) -> Outline:
    if model.is_dir():
        weights = Weights(model)
        return Outline(weights.family.name, weights.shape.hidden, weights.shape.layers)
    return outline_of(open_gguf(model))


def licence_of(model: Weights) -> str | None:
    """Gives the licence that its GGUF or its own model card states."""
    return read_licence(model.path).stated().get("license")


def is_head(config: Config) -> bool:
    named = re.search("Eagle3|DFlash|DSpark", str(config.get("architectures")))
    return "draft_vocab_size" in config or bool(named)


def takes_targets_tokenizer(model: Path) -> bool:
    """Others' heads are published without one."""
    return bool(head_config(model)) and not (model / "tokenizer.json").exists()


def head_config(folder: Path) -> Config | None:
    """Gives a folder's config if it holds a head, of whatever kind."""
    file = folder / "config.json"
    return config if file.is_file() and is_head(config := read_json(file)) else None


def _require_readable(file: GGUFFile) -> None:
    for name, tensor in file.tensors.items():
        if not (is_readable(tensor.type) or name == DRAFT_IDS):
            raise Unsupported(f"{tensor.type.name} weights can't be cut.")


def _has_own_head(folder: Path) -> bool:
    """transformers unties a head that differs from the embedding, whatever the config says."""
    stats = (file.stat() for file in folder.glob("*.safetensors") if file.exists())
    return _head_differs(folder, frozenset((stat.st_size, stat.st_mtime_ns) for stat in stats))


@cache
def _head_differs(folder: Path, version: object) -> bool:
    try:
        found = language_tensors(folder)
    except DistillError:  # The weights are not here yet, or `verify` will name the fault.
        return False
    tables = (tensor for name, tensor in found.items() if EMBEDDING.search(name))
    return HEAD in found and any(not found[HEAD].equals(table) for table in tables)


def _read_config(folder: Path) -> Config:
    if not (folder / "config.json").is_file():
        raise DistillError("it has no config.json. Give a transformers folder or a GGUF file.")
    return read_json(folder / "config.json")


def _require_unquantised(config: Config) -> None:
    if method := quantised_by(config):
        raise DistillError(
            f"its weights are quantised for another runtime, by {method}. "
            "GPTQ, AWQ, bitsandbytes and MLX can't be read. "
            "Use an unquantised copy of the model, or a GGUF of it."
        )
