"""Shows notes and progress on stderr."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from distill.util.units import show_duration

Advance = Callable[[float, str], None]  # the share done, and a few words on the state

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL = 30.0


def printable(text: str) -> str:
    """Disarms the control characters in users' text."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def note(text: str) -> None:
    _console.print(printable(text))


note_once = cache(note)


@contextmanager
def silenced() -> Iterator[None]:
    _console.quiet = True
    try:
        yield
    finally:
        _console.quiet = False


@contextmanager
def progress(title: str) -> Iterator[Advance]:
    """Shows a bar with a time estimate on a terminal, and a line now and then in a log."""
    began = logged = time.monotonic()
    first: tuple[float, float] | None = None  # a resumed job does not start from zero
    text = TextColumn("{task.description}", markup=False)
    columns = TextColumn(f"{title:<9}", markup=False), BarColumn(20), text
    with Progress(
        *columns, console=_console, disable=not _console.is_terminal, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=1)
        state = ""

        def advance(done: float, detail: str) -> None:
            nonlocal first, logged, state
            now = time.monotonic()
            done = min(done, 1)
            state = printable(detail)
            first = first or (now, done)
            line = f"{done:4.0%} {state}"
            if done > first[1]:
                line += f", {show_duration((now - first[0]) * (1 - done) / (done - first[1]))} left"
            bar.update(task, completed=done, description=line)
            if bar.disable and now - logged > _LOG_INTERVAL:
                logged = now
                note(f"{title}: {line}")

        yield advance
        closing = f"{state}, in {show_duration(time.monotonic() - began)}"
        bar.update(task, completed=1, description=closing)
        if bar.disable:
            note(f"{title}: {closing}")
