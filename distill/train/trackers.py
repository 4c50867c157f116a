"""Sends the metrics through accelerate's trackers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from distill.util.errors import DistillError, require_extra
from distill.util.progress import note


def known_trackers(names: Sequence[str]) -> tuple[str, ...]:
    """Refuses one that is unknown or not installed, before any long work."""
    if not names:
        return ()
    require_extra("train", "--log-with")
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise DistillError(f"--log-with {name} is unknown. Use one of: {known}.")
        if name not in map(str, get_available_trackers()):
            raise DistillError(f"--log-with {name} needs that package: pip install {name}")
    return tuple(dict.fromkeys(names))


class Trackers:
    """Any files go in `folder`. A tracker that fails is left out, and training goes on."""

    def __init__(self, names: Sequence[str], folder: Path, title: str) -> None:
        self._names = names
        self._folder = folder
        self._title = title
        self._open: dict[str, Any] = {}

    def start(self, step: int, settings: Mapping[str, Any]) -> None:
        """The next line is of this `step`. TensorBoard forgets any that it has from there on."""
        self.finish()
        if not self._names:
            return
        from accelerate import PartialState
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        PartialState()  # Its trackers ask this which process they are in.
        for name in self._names:
            kind = LOGGER_TYPE_TO_CLASS[name]
            folder = [str(self._folder)] * kind.requires_logging_directory
            options = {"purge_step": step} if name == "tensorboard" else {}
            self._open[name] = kind(self._title, *folder, **options)
        self._call("start")
        self._call("store_init_configuration", dict(settings))

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._call("log", dict(values), step=step)

    def finish(self) -> None:
        self._call("finish")
        self._open = {}

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> None:
        for name, tracker in list(self._open.items()):
            try:
                getattr(tracker, method)(*arguments, **keywords)
            except Exception as error:  # Each has exceptions of its own.
                note(f"warning: {name} failed, so only metrics.jsonl has what follows: {error}")
                del self._open[name]
