"""Opens the folder that a server records to, and deletes nothing from it without consent."""

from collections.abc import Callable
from pathlib import Path

from distill.export.tokenizer import vocabulary_of
from distill.formats.recording import USUAL_LIMIT, Recording, is_recording
from distill.models.fingerprint import model_fingerprint, sampled_fingerprint
from distill.util.errors import DistillError
from distill.util.files import digest
from distill.util.units import show_bytes

Confirm = Callable[[str], bool]


def agreed_limit(folder: Path, asked: int | None, confirm: Confirm | None) -> int:
    """Unless another is `asked` for, a recording keeps the limit that it has."""
    if not is_recording(folder):
        return asked or USUAL_LIMIT
    recording = Recording(folder)
    limit = asked or recording.limit
    if limit != recording.index.limit and (lost := recording.beyond(limit)):
        loss = (
            f"A limit of {show_bytes(limit)} deletes the oldest {len(lost)} of the "
            f"{len(recording.files())} answers in {folder} ({show_bytes(sum(lost))})."
        )
        if not (confirm and confirm(f"{loss} Delete them?")):
            raise DistillError(f"{loss} Give a larger --record-limit, or --yes to delete them.")
    return limit


def open_recording(folder: Path, target: Path, name: str, limit: int) -> Recording:
    """Starts one in a folder that was claimed, or goes on with the one that it has."""
    fingerprint = model_fingerprint(target)
    if is_recording(folder):
        recording = Recording(folder)
    else:
        recording = Recording.start(folder, name, fingerprint, digest(vocabulary_of(target).tokens))
    known = sampled_fingerprint(target) if recording.index.format == 1 else fingerprint
    if recording.index.fingerprint != known:
        raise DistillError(
            f"{folder} holds the answers of another model, {recording.index.target}. "
            "Choose another --record."
        )
    recording.update(fingerprint, limit)
    return recording
