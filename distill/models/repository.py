"""Lists and downloads the files of a hub repository, all from one commit."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from distill.util.errors import DistillError
from distill.util.files import write_text

_TIMEOUT = 15  # seconds


@dataclass(frozen=True)
class Repository:
    """If the hub did not answer, `failure` says why, and the files are those in its local cache."""

    name: str
    revision: str
    commit: str
    files: tuple[str, ...]
    failure: DistillError | None = None

    def matching(self, *patterns: str) -> list[str]:
        rooted = [f"/{pattern}" for pattern in patterns]
        return [name for name in self.files if any(map(PurePosixPath("/", name).match, rooted))]

    def download(self, *patterns: str) -> Path:
        """Gives the folder that the files are in."""
        if not (names := self.matching(*patterns)):
            raise self.failure or DistillError(f"{self.name} holds no model. Check the name.")
        if self.failure:
            return _cached(self.name) / "snapshots" / self.commit
        paths = [_download(self.name, self.commit, name) for name in names]
        folder = paths[0].parents[names[0].count("/")]
        # The library notes a branch's commit only when asked for the branch. Offline, we need it.
        ref = _cached(self.name) / "refs" / self.revision
        if self.revision != self.commit and folder.is_relative_to(_cached(self.name)):  # noqa: SIM102
            if not ref.is_file() or ref.read_text() != self.commit:
                write_text(ref, self.commit)
        return folder


@cache
def repository(name: str, revision: str) -> Repository:
    from huggingface_hub import model_info

    try:
        info = model_info(name, revision=revision, timeout=_TIMEOUT)
    except Exception as error:  # Each HTTP client and proxy has its own.
        ref = _cached(name) / "refs" / revision
        commit = ref.read_text() if ref.is_file() else revision
        folder = _cached(name) / "snapshots" / commit
        kept = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        return Repository(name, revision, commit, tuple(sorted(kept)), _refusal(name, error))
    files = tuple(file.rfilename for file in info.siblings or [])
    return Repository(name, revision, info.sha or revision, files)


def repository_at(path: str | Path) -> str | None:
    """Names the repository that a folder is a downloaded snapshot of."""
    match = re.search(r"/models--([^/]+)/snapshots/[^/]+$", Path(path).as_posix())
    return match[1].replace("--", "/", 1) if match else None


def _cached(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


@cache
def _download(name: str, commit: str, file: str) -> Path:
    """Goes file by file, since some mirrors lack the listing that `snapshot_download` asks for."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Stays silent when everything is already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    try:
        return Path(hf_hub_download(name, file, revision=commit, tqdm_class=DelayedBar))
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # It is a fault of the disk.
            raise
        raise _refusal(name, error) from None


def _refusal(name: str, error: Exception) -> DistillError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return DistillError(
            f"{name} is gated. To gain access:\n"
            f"  1. Accept its terms at https://huggingface.co/{name}, and wait for any approval.\n"
            "  2. Make a read token at https://huggingface.co/settings/tokens\n"
            "  3. Run `hf auth login`, or set $HF_TOKEN, and repeat this command."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return DistillError(
        f"{name} is not a local path, and the hub did not serve it ({cause}). "
        "Check the name and the connection; for a private model, run: hf auth login"
    )
