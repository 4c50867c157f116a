"""Keeps the user's `--data` on disk, split into rows to train on and rows to measure on."""

import hashlib
import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path

from distill.data.prompts import Prompt, stream_prompts
from distill.formats.recording import Exchange, Recording, is_recording
from distill.formats.rundir import is_run, stored_run
from distill.formats.samples import Sample
from distill.util.errors import DistillError
from distill.util.files import cache_home, digest
from distill.util.progress import note

_MOST_HELD_OUT = 24
_HELD_OUT_EVERY = 5
_RECORDED_HELD_OUT_EVERY = 8
_CHOOSING_EVERY = 6
_MOST_EXAMPLES = 1024


class DiskPrompts:
    """Keeps prompts in a nameless file. Memory holds 8 bytes for each."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        cache_home().mkdir(parents=True, exist_ok=True)  # the system's own folder may be in memory
        self._file = tempfile.TemporaryFile(dir=cache_home())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("Q")
        for prompt in prompts:
            self._starts.append(self._file.tell())
            self._file.write(json.dumps(vars(prompt)).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Prompt:
        self._file.seek(self._starts[number])
        return Prompt(**json.loads(self._file.readline()))

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.__getitem__, range(len(self)))


class Data:
    """With a `held_out_rows` of None, it holds out as many as it can spare.

    Recordings give the rows to measure on only where no file does. If it `chooses`, it sets a few
    more rows aside.
    """

    def __init__(
        self,
        sources: Sequence[str | Path],
        measured: Sequence[Prompt] = (),
        held_out_rows: int | None = 0,
        *,
        chooses: bool = False,
    ) -> None:
        sources = [sources] if isinstance(sources, str | Path) else sources
        self.recordings = [Recording(Path(s).expanduser()) for s in filter(is_recording, sources)]
        self.runs = [Path(source).expanduser() for source in filter(is_run, sources)]
        earlier = list(filter(None, map(stored_run, self.runs)))
        # Such a run may have trained on any row of ours.
        if any(
            not run.held_out_rows and run.fingerprints.data != _fingerprint([]) for run in earlier
        ):
            held_out_rows = 0
        exact = {repr(prompt.identity) for prompt in measured}
        copies = 0

        def others() -> Iterator[Prompt]:
            nonlocal copies
            for source in filterfalse(is_run, filterfalse(is_recording, sources)):
                for prompt in stream_prompts(source):
                    copies += (is_copy := repr(prompt.identity) in exact)
                    if not is_copy:
                        yield prompt

        rows = DiskPrompts(others())
        self.fingerprint = _fingerprint(rows)
        self.held_out = hold_out(rows, held_out_rows)
        self._spares_recorded = not len(rows) and held_out_rows != 0
        if self.recordings:
            self.fingerprint = digest(self.fingerprint, [r.index.id for r in self.recordings])
            self.held_out = self.held_out or self._recorded_held_out()
        if earlier:
            self.fingerprint = digest(self.fingerprint, [run.cache_key for run in earlier])
        self._kept_apart = kept_apart = {_normalised(p) for p in (*measured, *self.held_out)}

        def trainable() -> Iterator[Prompt]:
            nonlocal copies
            for prompt in rows:
                copies += (leaks := _leaks(prompt, kept_apart))
                if not (leaks or prompt.is_blank):
                    yield prompt

        self.training = DiskPrompts(trainable())
        # A draft's weights and its quantisation are chosen on these.
        self.choosing = _to_choose_on(self.training) if chooses else []
        if apart := {_normalised(prompt) for prompt in self.choosing}:
            self.training = DiskPrompts(p for p in self.training if not _leaks(p, apart))
        if copies:
            note(f"Left {copies} rows of --data out of training, because they are measured on.")

    def recorded(self) -> Iterator[Sample]:
        """Gives the recorded answers that may be trained on, newest first."""
        return (exchange.sample() for _, exchange in self._recorded())

    def _recorded(self) -> Iterator[tuple[Prompt, Exchange]]:
        for recording in self.recordings:
            for exchange in recording.newest_first():
                prompt = Prompt(exchange.messages, tools=exchange.tools)
                if not (self._is_spare(prompt) or _leaks(prompt, self._kept_apart)):
                    yield prompt, exchange

    @cached_property
    def examples(self) -> "DiskPrompts":
        """Gives prompts that show the user's manner. None of them is measured on."""
        if len(self.training):
            return self.training
        return DiskPrompts(islice((prompt for prompt, _ in self._recorded()), _MOST_EXAMPLES))

    def _recorded_held_out(self) -> list[Prompt]:
        spare = {}
        for recording in self.recordings:
            if not recording.files():
                raise DistillError(f"{recording.folder} has no answers yet. Serve some requests.")
            for exchange in recording.newest_first():
                if self._is_spare(prompt := Prompt(exchange.messages, tools=exchange.tools)):
                    spare[_normalised(prompt)[1]] = prompt
                if len(spare) == _MOST_HELD_OUT:
                    return list(spare.values())
        return list(spare.values()) if len(spare) > 1 else []

    def _is_spare(self, prompt: Prompt) -> bool:
        """It goes by the first question, so a chat is held out whole as the recording changes."""
        first = _normalised(prompt)[1:2]
        chosen = int(digest(first), 16) % _RECORDED_HELD_OUT_EVERY == 0
        return self._spares_recorded and bool(first) and chosen


def hold_out(prompts: Iterable[Prompt], count: int | None) -> list[Prompt]:
    """Picks distinct rows to measure on, whatever the file's order."""
    first: dict[str, Prompt] = {}
    for prompt in prompts:
        first[digest(prompt.identity)] = prompt
        if len(first) > _MOST_HELD_OUT * _HELD_OUT_EVERY:
            del first[max(first)]
    count = len(first) // _HELD_OUT_EVERY if count is None else count
    return [first[key] for key in sorted(first)[:count]] if count > 1 else []


def _to_choose_on(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Under three rows would tell less than held-out answers to the others do."""
    distinct = hold_out(prompts, _MOST_HELD_OUT * _HELD_OUT_EVERY)
    count = len(distinct) // _CHOOSING_EVERY
    return distinct[:count] if count >= 3 else []


def _fingerprint(prompts: Iterable[Prompt]) -> str:
    """Gives the `digest` of a list of their identities, without making the list."""
    state = hashlib.sha256(b"[[")
    for number, prompt in enumerate(prompts):
        if number:
            state.update(b", ")
        state.update(json.dumps(prompt.identity, sort_keys=True).encode())
    state.update(b"]]")
    return state.hexdigest()[:16]


def _normalised(prompt: Prompt) -> tuple[str, ...]:
    """Gives the system's words and each of the user's turns, without their case and spacing."""
    said = [(m["role"], " ".join(m["content"].casefold().split())) for m in prompt.messages]
    system = "".join(text for role, text in said if role == "system")
    return system, *(text for role, text in said if role == "user")


def _leaks(prompt: Prompt, measured: set[tuple[str, ...]]) -> bool:
    """Says whether it is a measured prompt, or adds only a system turn or later turns to one."""
    system, *turns = _normalised(prompt)
    longest = min(len(turns), max(map(len, measured), default=0))
    return any((own, *turns[: n + 1]) in measured for own in (system, "") for n in range(longest))
