"""A batch is written by a server, by the faster engine here, or by that engine in every worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from distill.compute import distributed
from distill.compute.device import compute_dtype, open_device, own_memory, release_memory
from distill.formats.cache import Sample
from distill.generate import capacity
from distill.generate.batch import write_batch
from distill.generate.conversation import Script
from distill.generate.endpoint import Endpoint, Server
from distill.generate.engines import Engine, LlamaCppEngine, TorchEngine
from distill.generate.served import write_served_batch
from distill.generate.spread import SpreadEngine, gpu_room
from distill.llamacpp import Model, Placement
from distill.llamacpp.devices.fitting import SPARE
from distill.llamacpp.devices.gpus import gpus
from distill.models.weights import Weights, open_teacher
from distill.util.machine import free_memory
from distill.util.timed_choices import remembered

_PROBED = 120  # tokens of context

GoOn = Callable[[int], bool]  # is told how many tokens of the batch are written


@dataclass(frozen=True)
class ScriptBatch:
    scripts: list[Script]
    length: int
    rng: np.random.Generator
    row: np.dtype


class Writer(ABC):
    name: str
    rate: float  # tokens a second, until a batch has shown it

    @abstractmethod
    def capacity(self, length: int) -> int:
        """Says how many conversations a batch may have."""

    @abstractmethod
    def write(self, batch: ScriptBatch, go_on: GoOn) -> list[Sample]: ...

    def close(self) -> None:
        """Frees whatever this object's end would not."""
        return None


def writer_for(
    teacher: Weights,
    target: Model,
    placement: Placement,
    layers: Sequence[int],
    server: Server | None,
    repeatable: bool = False,
) -> Writer:
    if server:
        return _Served(server, target)
    # One model that is spread over all GPUs leaves the other workers nothing to do.
    device = open_device(placement)
    spread = target.gpu_layers or _spreads(teacher, target, device)
    if distributed.world_size() > 1 and (not spread or _suits_torch(teacher, target, device)):
        return _Shared(teacher.path, target.file.parts[0], placement, layers, repeatable)
    return _Local(teacher, target, placement, layers, repeatable)


class _Served(Writer):
    name = "a server"

    def __init__(self, server: Server, target: Model) -> None:
        self._endpoint = Endpoint(server, target)
        self._ends = target.end_tokens
        self.rate = 30 * self.capacity(0)  # a high guess: a batch that is cut short loses little

    def capacity(self, length: int) -> int:
        return 4 * max(self._endpoint.requests_at_once, 8)

    def write(self, batch: ScriptBatch, go_on: GoOn) -> list[Sample]:
        return write_served_batch(
            self._endpoint, batch.scripts, batch.length, self._ends, batch.rng, go_on
        )


class _Local(Writer):
    def __init__(
        self,
        teacher: Weights,
        target: Model,
        placement: Placement,
        layers: Sequence[int],
        repeatable: bool,
    ) -> None:
        self._teacher = teacher
        self._ends = target.end_tokens
        device = open_device(placement)
        self._engine, self.rate = _fastest_engine(
            teacher, target, device, placement.threads, layers, repeatable
        )
        release_memory()  # of the engine that lost
        self._room = _room(self._engine, target, device)
        self.name = self._engine.name

    def capacity(self, length: int) -> int:
        return capacity.sequences_at_once(self._teacher.shape, length, *self._room)

    def write(self, batch: ScriptBatch, go_on: GoOn) -> list[Sample]:
        return write_batch(
            self._engine, batch.scripts, batch.length, self._ends, batch.rng, go_on, batch.row
        )


class _Shared(Writer):
    """The leader makes this. Each worker writes an equal part of every batch, to its end."""

    def __init__(
        self,
        teacher: Path,
        target: Path,
        placement: Placement,
        layers: Sequence[int],
        repeatable: bool,
    ) -> None:
        self.rate = distributed.run_on_all(
            _open_own, teacher, target, placement, layers, repeatable
        )
        self.name = f"{_own[0].name} in {distributed.world_size()} workers"

    def capacity(self, length: int) -> int:
        return distributed.world_size() * _own[0].capacity(length)

    def write(self, batch: ScriptBatch, go_on: GoOn) -> list[Sample]:
        return distributed.run_on_all(_write_own, batch, go_on=go_on)

    def close(self) -> None:
        distributed.run_on_all(_close_own)


_own: list[_Local] = []  # this worker's part of a `_Shared`


def _open_own(
    teacher: Path, target: Path, placement: Placement, layers: Sequence[int], repeatable: bool
) -> float:
    _own.append(
        _Local(
            open_teacher(teacher),
            Model(target),
            distributed.share_of(placement),
            layers,
            repeatable,
        )
    )
    return sum(distributed.all_gather(_own[0].rate))


def _write_own(batch: ScriptBatch, go_on: GoOn = lambda written: True) -> list[Sample]:
    def shown(written: int) -> bool:
        go_on(distributed.world_size() * written)
        return True

    scripts = batch.scripts[distributed.rank() :: distributed.world_size()]
    rng = batch.rng.spawn(distributed.world_size())[distributed.rank()]
    samples = _own[0].write(replace(batch, scripts=scripts, rng=rng), shown) if scripts else []
    return [sample for part in distributed.all_gather(samples) for sample in part]


def _close_own() -> None:
    _own.clear()
    release_memory()


def _fastest_engine(
    teacher: Weights,
    target: Model,
    device: torch.device,
    threads: int,
    layers: Sequence[int],
    repeatable: bool,
) -> tuple[Engine, float]:
    engines: list[Engine] = [LlamaCppEngine(target, threads, layers)]
    if _suits_torch(teacher, target, device):
        engines.append(TorchEngine(teacher, device, layers=layers))
    elif _spreads(teacher, target, device):
        engines = [SpreadEngine(teacher.path, device, layers, max_memory=gpu_room())]
    rooms = (_room(engine, target, device) for engine in engines)
    sequences = min(32, *(capacity.sequences_at_once(teacher.shape, 256, *room) for room in rooms))
    held = min(_PROBED, teacher.shape.context // 2)
    rates = [_probe(engine, sequences, held, target.vocab_size) for engine in engines]
    best = int(np.argmax(rates))
    if repeatable:
        shape = teacher.shape.summary().to_json()
        question = ["engine", shape, target.step_bytes, target.gpu_layers, device.type]
        best = remembered(question, [engine.name for engine in engines], lambda: best)
    return engines[best], rates[best]


def _suits_torch(teacher: Weights, target: Model, device: torch.device) -> bool:
    room = gpu[0] if (gpu := own_memory(device)) else _share_of_memory()
    fits = capacity.suits_torch(teacher.shape, room) and teacher.shape.vocab == target.vocab_size
    return fits and not teacher.opaque


def _spreads(teacher: Weights, target: Model, device: torch.device) -> bool:
    """Says whether accelerate should hold it, because torch has GPUs and llama.cpp has none."""
    if not own_memory(device) or teacher.gguf or target.gpu_layers or not find_spec("accelerate"):
        return False
    size = compute_dtype(device).itemsize * teacher.shape.parameters
    return size < sum(gpu_room().values()) and teacher.shape.vocab == target.vocab_size


def _share_of_memory() -> int:
    return free_memory() // distributed.local_world_size()


def _probe(engine: Engine, sequences: int, held: int, vocab: int) -> float:
    """Times steps after `held` tokens, since the engines differ most in attention."""
    engine.start([0] * held, sequences, held + 3)
    times = []
    # The tokens differ, since equal ones would share their experts.
    for tokens in np.random.default_rng(0).integers(vocab, size=(3, sequences, 1)).tolist():
        began = time.perf_counter()
        engine.step(tokens)[0, 0].item()
        times.append(time.perf_counter() - began)
    engine.start([], 1, 1)  # This gives its KV cache back.
    return sequences / min(times)


def _room(engine: Engine, target: Model, device: torch.device) -> tuple[int, bool]:
    """Gives the bytes that are free where its KV cache goes, and whether that is a GPU."""
    if not isinstance(engine, LlamaCppEngine):
        return (gpu[0], True) if (gpu := own_memory(device)) else (_share_of_memory(), False)
    if not target.gpu_layers:
        return _share_of_memory(), False
    spare = [max(gpu.free - SPARE, 0) for gpu in gpus()]
    return len(spare) * min(spare), True  # Each holds the cache of its own layers.
