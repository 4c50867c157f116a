"""What comes of a user's prompts is for that user alone. Everything else follows the umask."""

import errno
import stat
from pathlib import Path

from distill.util.progress import note_once

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def private_folder(folder: Path) -> Path:
    """Makes the folder if need be, and closes it to other users. Its parents are left alone."""
    folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    _close(folder)
    return folder


def is_private(path: Path) -> bool:
    return not path.stat().st_mode & _OTHERS


def make_private(path: Path) -> None:
    """Closes a file to other users, or a folder and all that is in it."""
    _close(path)
    for inner in path.rglob("*") if path.is_dir() else ():
        if not inner.is_symlink():
            _close(inner)


def _close(path: Path) -> None:
    try:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        note_once(
            "warning: other users may be able to read what is made from your prompts, since the "
            "folder is not yours or its disk keeps no permissions."
        )
