"""A run's folder keeps its settings, its clock, and which of its stages are done."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from distill.formats.cache import Cache
from distill.formats.migrations import migrate_run
from distill.formats.run import FORMAT, EarlierRound, RunState, StageResult, Stages, TrainSettings
from distill.util.errors import DistillError
from distill.util.files import check_format, read_json, remove, write_json
from distill.util.locking import LOCK, locked

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
LOGS = "logs"  # The trackers of --log-with write here.
SHARE = "share"
DRAFT = "draft.gguf"  # It has the target's vocabulary.
FASTEST = "fastest.gguf"  # A run has this only where it beats that in our decoder.

_MAY_GROW = ("budget", "tokens")
_PROGRESS = ("cache_key", "seconds", "stages", "rounds", "own_inputs", "divergences", "shared")
_RESUME = "Repeat the first command to resume it, or choose another --out."


def stored_run(folder: Path) -> RunState | None:
    """Refuses a folder that holds anything but a run."""
    if not (index := folder / "run.json").exists():
        if folder.exists() and (folder.is_file() or not all(map(_is_scratch, folder.iterdir()))):
            raise DistillError(f"{folder} exists and is not a run folder. Choose another --out.")
        return None
    stored = read_json(index)
    if "fingerprints" not in stored:
        raise DistillError(f"{index} is not ours. Choose another --out.")
    return RunState.from_json(check_format(stored, FORMAT, index), migrate_run, index)


def is_run(path: str | Path) -> bool:
    folder = Path(path).expanduser()
    return (folder / "run.json").is_file() and not (folder / "config.json").exists()


def run_text(folder: Path) -> Cache:
    state = stored_run(folder)
    assert state
    return Cache(folder / "cache", state.cache_key)


def run_draft(draft: str | Path, *, fastest: bool = False) -> str | Path:
    """Gives the file that a run's folder stands for. Any other draft passes through."""
    if not is_run(draft):
        return draft
    state = stored_run(folder := Path(draft).expanduser())
    exported = state and state.stages.export
    file = folder / (FASTEST if fastest and exported and exported.fastest else DRAFT)
    if not file.is_file():
        raise DistillError(f"{folder} has no {file.name} yet. Repeat its distill run command.")
    return file


def run_student(model: str | Path) -> str | Path:
    """Gives a run's unquantised student, or else its draft. Any other model passes through."""
    student = Path(model).expanduser() / "student"
    return student if is_run(model) and student.is_dir() else run_draft(model)


def parts_of(checkpoint: Path) -> list[Path]:
    """Lists what the workers have stored beside it, at any step and in any release."""
    patterns = f"{checkpoint.stem}-*.shards", f"{checkpoint.stem}-*-*{checkpoint.suffix}"
    return [path for pattern in patterns for path in checkpoint.parent.glob(pattern)]


def remove_checkpoint(folder: Path) -> None:
    for file in (folder / CHECKPOINT, *parts_of(folder / CHECKPOINT)):
        remove(file)


def _is_scratch(path: Path) -> bool:
    return path.name == LOCK or path.match(".run.json.*.partial")


def require_same_training(folder: Path, was: TrainSettings, new: TrainSettings) -> None:
    for name, value in new:
        if value != (before := getattr(was, name)):
            started = f"{name} {before}" if before else f"the method's own {name}"
            raise DistillError(f"{folder} was started with {started}, not {value}. {_RESUME}")


def _resumed(folder: Path, stored: RunState, new: RunState) -> RunState:
    """Gives `new` the stored run's progress, unless that was made from other inputs."""
    require_same_training(folder, stored.settings.train, new.settings.train)
    for name, value in new.settings:
        was = getattr(stored.settings, name)
        grown = name in _MAY_GROW and was and value and value > was
        if was != value and not (grown and stored.stages.train):
            fix = "Repeat the first command to finish it, then give it more." if grown else _RESUME
            raise DistillError(f"{folder} was started with {name} {was}, not {value}. {fix}")
    for name, value in new.fingerprints:
        if getattr(stored.fingerprints, name) != value:
            raise DistillError(f"{folder} was started with another {name}. {_RESUME}")
    if stored.settings != new.settings:
        remove_checkpoint(folder)
        _start_next_round(stored)
    return new.model_copy(update={name: getattr(stored, name) for name in _PROGRESS})


def _start_next_round(state: RunState) -> None:
    """A trained run that is given more keeps its text and its student, and does the rest again."""
    stages = state.stages
    assert stages.generate and stages.prune and stages.train
    finished = EarlierRound(
        seconds=state.seconds - state.earlier_seconds - stages.prune.seconds,
        teacher_tokens=stages.generate.tokens,
        trained_tokens=stages.train.tokens,
        agreement=stages.train.agreement,
        kept_start=stages.train.kept_start,
        steps=stages.train.steps,
    )
    state.rounds.append(finished)
    state.stages = Stages(prune=stages.prune)


class RunDir:
    def __init__(self, folder: Path, state: RunState, set_up_seconds: float) -> None:
        self.folder = folder
        self.state = state
        self._zero = time.monotonic() - state.seconds - set_up_seconds

    @classmethod
    @contextmanager
    def open(
        cls,
        folder: Path,
        new: RunState,
        set_up_seconds: float,
        upgrade: Callable[[RunState, RunState], None],
    ) -> Iterator["RunDir"]:
        """Locks the folder, and goes on from any run in it. `new` has no progress yet."""
        stored_run(folder)
        with locked(folder, f"another run is using {folder}. Wait, or choose another --out."):
            if stored := stored_run(folder):
                upgrade(stored, new)
            run = cls(folder, _resumed(folder, stored, new) if stored else new, set_up_seconds)
            run.save()
            yield run

    @property
    def seconds(self) -> float:
        """Reads the run's clock, which leaves out work that an interruption lost."""
        return float(time.monotonic() - self._zero)

    def finish(self, stage: str, result: StageResult) -> None:
        result.seconds = self._stage_seconds
        setattr(self.state.stages, stage, result)
        self.save()

    def forget(self, stage: str) -> None:
        """Marks a stage as not done, and gives its time back."""
        done = self.state.stages.done
        self._zero += done.pop(stage, StageResult()).seconds
        self.state.stages = Stages.model_validate(done)

    def has_changed(self, name: str, fingerprint: str) -> bool:
        """Says whether one of its files is not as a stage read it. The first sight is noted."""
        return self.state.own_inputs.setdefault(name, fingerprint) != fingerprint

    def count_divergence(self) -> None:
        """The clock goes back to the last checkpoint, as it does after any other fault."""
        self.state.divergences += 1
        self._zero += self.seconds - self.state.seconds
        self.save()

    def restart_stage(self) -> None:
        """Gives back the time of the stage that is under way."""
        self._zero += self._stage_seconds

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._zero += time.monotonic() - began

    def save(self) -> None:
        self.state.seconds = self.seconds
        self.save_state()

    def save_state(self) -> None:
        """Saves it with the clock as it last was."""
        write_json(self.folder / "run.json", self.state.to_json())

    @property
    def _stage_seconds(self) -> float:
        return self.seconds - self.state.earlier_seconds - self.state.stages.seconds
