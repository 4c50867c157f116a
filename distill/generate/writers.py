"""Who writes a wave: a server, the faster engine here, or that engine in every worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from distill.compute import team
from distill.compute.device import compute_dtype, open_device
from distill.formats.cache import Sample
from distill.generate import plan
from distill.generate.conversation import Script
from distill.generate.endpoint import Endpoint
from distill.generate.engines import Engine, LlamaCppEngine, TorchEngine
from distill.generate.served import write_served_wave
from distill.generate.spread import SpreadEngine, gpu_room
from distill.generate.wave import write_wave
from distill.llamacpp import Model
from distill.models.weights import Weights, open_teacher
from distill.util.machine import Placement, free_memory
from distill.util.timed_choices import remembered

_PROBED = 120  # tokens of context

GoOn = Callable[[int], bool]  # is told how many tokens of the wave are written


@dataclass(frozen=True)
class Wave:
    scripts: list[Script]
    length: int
    rng: np.random.Generator
    row: np.dtype


class Writer(ABC):
    name: str
    rate: float  # tokens a second, until a wave has shown it

    @abstractmethod
    def capacity(self, length: int) -> int:
        """Conversations in a wave."""

    @abstractmethod
    def write(self, wave: Wave, go_on: GoOn) -> list[Sample]: ...

    def close(self) -> None:
        """Frees whatever this object's end would not."""
        return None


def writer_for(
    teacher: Weights,
    target: Model,
    placement: Placement,
    layers: Sequence[int],
    url: str | None,
    repeatable: bool = False,
) -> Writer:
    if url:
        return _Served(url, target)
    # One model that is spread over all GPUs leaves the other workers nothing to do.
    device = open_device(placement)
    spread = target.gpu_layers or _spreads(teacher, target, device)
    if team.size() > 1 and (not spread or _suits_torch(teacher, target, device)):
        return _Shared(teacher.path, target.file.parts[0], placement, layers, repeatable)
    return _Local(teacher, target, placement, layers, repeatable)


class _Served(Writer):
    name = "a server"

    def __init__(self, url: str, target: Model) -> None:
        self._endpoint, self._ends = Endpoint(url, target), target.end_tokens
        self.rate = 30 * self.capacity(0)  # a high guess: a wave that is cut short loses little

    def capacity(self, length: int) -> int:
        return 4 * max(self._endpoint.requests_at_once, 8)

    def write(self, wave: Wave, go_on: GoOn) -> list[Sample]:
        return write_served_wave(
            self._endpoint, wave.scripts, wave.length, self._ends, wave.rng, go_on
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
        self._teacher, self._ends, self._device = teacher, target.end_tokens, open_device(placement)
        self._engine, self.rate = _fastest_engine(
            teacher, target, self._device, placement.thread_count, layers, repeatable
        )
        self.name = self._engine.name

    def capacity(self, length: int) -> int:
        return _capacity(self._teacher, self._device, length)

    def write(self, wave: Wave, go_on: GoOn) -> list[Sample]:
        return write_wave(
            self._engine, wave.scripts, wave.length, self._ends, wave.rng, go_on, wave.row
        )


class _Shared(Writer):
    """Made by the leader. Each worker writes an equal part of every wave, to its end."""

    def __init__(
        self,
        teacher: Path,
        target: Path,
        placement: Placement,
        layers: Sequence[int],
        repeatable: bool,
    ) -> None:
        self.rate = team.together(_open_own, teacher, target, placement, layers, repeatable)
        self.name = f"{_own[0].name} in {team.size()} workers"

    def capacity(self, length: int) -> int:
        return team.size() * _own[0].capacity(length)

    def write(self, wave: Wave, go_on: GoOn) -> list[Sample]:
        return team.together(_write_own, wave, go_on=go_on)

    def close(self) -> None:
        team.together(_close_own)


_own: list[_Local] = []  # this worker's part of a `_Shared`


def _open_own(
    teacher: Path, target: Path, placement: Placement, layers: Sequence[int], repeatable: bool
) -> float:
    _own.append(
        _Local(open_teacher(teacher), Model(target), team.share_of(placement), layers, repeatable)
    )
    return sum(team.everyones(_own[0].rate))


def _write_own(wave: Wave, go_on: GoOn = lambda written: True) -> list[Sample]:
    def shown(written: int) -> bool:
        go_on(team.size() * written)
        return True

    scripts, rng = (
        wave.scripts[team.rank() :: team.size()],
        wave.rng.spawn(team.size())[team.rank()],
    )
    samples = _own[0].write(replace(wave, scripts=scripts, rng=rng), shown) if scripts else []
    return [sample for part in team.everyones(samples) for sample in part]


def _close_own() -> None:
    _own.clear()
    torch.cuda.empty_cache()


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
    sequences = min(32, _capacity(teacher, device, 256))
    held = min(_PROBED, teacher.shape.context // 2)
    rates = [_probe(engine, sequences, held) for engine in engines]
    best = int(np.argmax(rates))
    if repeatable:
        question = [
            "engine",
            teacher.shape.summary(),
            target.step_bytes,
            target.gpu_layers,
            device.type,
        ]
        best = remembered(question, [engine.name for engine in engines], lambda: best)
    return engines[best], rates[best]


def _suits_torch(teacher: Weights, target: Model, device: torch.device) -> bool:
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _own_memory()
    fits = plan.suits_torch(teacher.shape, room) and teacher.shape.vocab == target.vocab_size
    return fits and not teacher.closed


def _spreads(teacher: Weights, target: Model, device: torch.device) -> bool:
    """Whether accelerate should hold it: torch has the GPUs for it, and llama.cpp has none."""
    if device.type != "cuda" or teacher.gguf or target.gpu_layers or not find_spec("accelerate"):
        return False
    size = compute_dtype(device).itemsize * teacher.shape.parameters
    return size < sum(gpu_room().values()) and teacher.shape.vocab == target.vocab_size


def _own_memory() -> int:
    return free_memory() // team.on_this_machine()


def _probe(engine: Engine, sequences: int, held: int) -> float:
    """After `held` tokens, since the engines differ most in attention."""
    engine.start([0] * held, sequences, held + 3)
    times = []
    for step in range(3):
        began = time.perf_counter()
        engine.step([[step]] * sequences)[0, 0].item()
        times.append(time.perf_counter() - began)
    return sequences / min(times)


def _capacity(teacher: Weights, device: torch.device, length: int) -> int:
    on_gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info(device)[1] if on_gpu else _own_memory()
    return plan.sequences_at_once(teacher.shape, length, memory, on_gpu)
