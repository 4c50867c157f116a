"""Tells whether the user's files have changed, however a release reads them."""

from dataclasses import dataclass
from pathlib import Path

from distill.formats.recording import Recording, is_recording
from distill.formats.rundir import is_run
from distill.util.files import digest, fingerprint
from distill.util.privacy import is_private


@dataclass(frozen=True)
class Sources:
    """These are `--data`, `--prompts`, `--text` and `--student`, as they were given."""

    data: tuple[str | Path, ...]
    prompts: str | Path | None
    text: str | Path | None = None
    student: str | Path | None = None

    @property
    def are_private(self) -> bool:
        """Says whether the run learns from the user's own text. A corpus on the hub is not that."""
        runs = [Path(name).expanduser() for name in self.data if is_run(name)]
        is_local = bool(self.text) and Path(self.text or "").expanduser().exists()
        start = Path(self.student or "").expanduser()
        if self.student and start.exists() and is_private(start):  # It has learnt from such text.
            return True
        return is_local or len(runs) < len(self.data) or any(map(is_private, runs))

    def corpus_fingerprint(self) -> str | None:
        if not self.text:
            return None
        path = Path(self.text).expanduser()
        return fingerprint(_files(path)) if path.exists() else str(self.text)

    def fingerprint(self) -> str | None:
        """Gives None if one is a run, or a data set on the hub, whose files we never see."""
        if any(map(is_run, self.data)):  # Its files change as it goes on.
            return None
        parts: list[object] = [len(self.data)]
        for path in self._paths:
            if not path.exists():
                return None
            parts.append(
                Recording(path).index.id if is_recording(path) else fingerprint(_files(path))
            )
        return digest(parts)

    def modified_after(self, file: Path) -> bool:
        moment = file.stat().st_mtime_ns
        local = (path for path in self._paths if path.exists() and not is_recording(path))
        return any(own.stat().st_mtime_ns > moment for path in local for own in _files(path))

    @property
    def _paths(self) -> list[Path]:
        return [Path(name).expanduser() for name in (*self.data, self.prompts) if name]


def _files(path: Path) -> list[Path]:
    """Leaves out hidden files, and any run that lies among the documents."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    runs = [index.parent for index in path.rglob("*/run.json")]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not any(map(file.is_relative_to, runs))
    ]
