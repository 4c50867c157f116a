"""A run's folder: its settings, its clock, and which stages are done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from distill.util.errors import DistillError
from distill.util.files import check_format, read_json, remove, write_json

FORMAT = 2
STAGES = ("generate", "prune", "train", "export", "eval")

CHECKPOINT = "checkpoint.safetensors"

_LOCK = ".lock"
_GROWS = ("budget", "tokens")


def stored_run(folder: Path) -> dict[str, Any] | None:
    """Refuses a folder that holds anything but a run."""
    if not (index := folder / "run.json").exists():
        if folder.exists() and (folder.is_file() or not all(map(_is_scratch, folder.iterdir()))):
            raise DistillError(f"{folder} exists and is not a run folder. Choose another --out.")
        return None
    state = read_json(index)
    if "fingerprints" not in state:
        raise DistillError(f"{index} is not ours. Choose another --out.")
    return _added_in_format_2() | check_format(state, FORMAT, index) | {"format": FORMAT}


def remove_checkpoint(folder: Path) -> None:
    for file in (folder / CHECKPOINT, *folder.glob("checkpoint-*-*.safetensors")):
        remove(file)


def _added_in_format_2() -> dict[str, Any]:
    return {"plan": None, "held_out_rows": 0, "rounds": []}


def _is_scratch(path: Path) -> bool:
    return path.name == _LOCK or path.match(".run.json.*.partial")


def _state(folder: Path, settings: dict[str, Any], fingerprints: dict[str, Any]) -> dict[str, Any]:
    """Where to go on from. Stages made with other settings are never reused."""
    if not (state := stored_run(folder)):
        identity = {"settings": settings, "fingerprints": fingerprints}
        return {"format": FORMAT, **identity, "seconds": 0, "stages": {}, **_added_in_format_2()}
    for name, value in settings.items():
        was = state["settings"].get(name)
        grown = name in _GROWS and was and value and value > was
        if was != value and not (grown and "train" in state["stages"]):
            raise DistillError(
                f"{folder} was started with {name} {was}, not {value}. Repeat the first command "
                + (
                    "to finish it, then give it more."
                    if grown
                    else "to resume it, or choose another --out."
                )
            )
    for name, value in fingerprints.items():
        if state["fingerprints"].get(name) != value:
            raise DistillError(
                f"{folder} was started with another {name}. "
                "Repeat the first command to resume it, or choose another --out."
            )
    if any(state["settings"].get(name) != settings[name] for name in _GROWS):
        remove_checkpoint(folder)
        return _next_round(state) | {"settings": settings}
    return state


def _next_round(state: dict[str, Any]) -> dict[str, Any]:
    """A trained run was given more. It keeps its text and its student, and does the rest again."""
    stages = state["stages"]
    done = {
        "seconds": state["seconds"] - seconds_before(state) - stages["prune"]["seconds"],
        "teacher_tokens": stages["generate"]["tokens"],
        "trained_tokens": stages["train"]["tokens"],
        "agreement": stages["train"]["agreement"],
    }
    return state | {"stages": {"prune": stages["prune"]}, "rounds": [*state["rounds"], done]}


def seconds_before(state: dict[str, Any]) -> float:
    """What earlier rounds took."""
    return sum(done["seconds"] for done in state["rounds"])


class RunDir:
    def __init__(self, folder: Path, state: dict[str, Any], set_up_seconds: float) -> None:
        self.folder, self.state = folder, state
        self.stages: dict[str, dict[str, Any]] = state["stages"]
        self._zero = time.monotonic() - state["seconds"] - set_up_seconds

    @classmethod
    @contextmanager
    def open(
        cls,
        folder: Path,
        settings: dict[str, Any],
        fingerprints: dict[str, Any],
        set_up_seconds: float,
        decisions: dict[str, Any],
    ) -> Iterator["RunDir"]:
        """`decisions` are stored, so that a resumed run keeps to them."""
        stored_run(folder)
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise DistillError(
                f"another run is using {folder}. Wait, or choose another --out."
            ) from None
        try:
            for leftover in list(folder.rglob(".*.partial")):  # from a run that was killed
                remove(leftover)
            run = cls(folder, _state(folder, settings, fingerprints) | decisions, set_up_seconds)
            run.save()
            yield run
        finally:
            lock.release()

    @property
    def seconds(self) -> float:
        """On the run's clock. Work that an interruption lost is not on it."""
        return float(time.monotonic() - self._zero)

    def finish(self, stage: str, results: dict[str, Any]) -> None:
        earlier = seconds_before(self.state) + sum(done["seconds"] for done in self.stages.values())
        self.stages[stage] = results | {"seconds": self.seconds - earlier}
        self.save()

    def forget(self, stage: str) -> None:
        """Marks a stage as not done, and gives its time back."""
        self._zero += self.stages.pop(stage, {}).get("seconds", 0)

    def restart_stage(self) -> None:
        """Gives back the time of the stage that is under way."""
        done = seconds_before(self.state) + sum(stage["seconds"] for stage in self.stages.values())
        self._zero += self.seconds - done

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._zero += time.monotonic() - began

    def save(self) -> None:
        write_json(self.folder / "run.json", self.state | {"seconds": self.seconds})
