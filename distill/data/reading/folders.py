"""Lists the files of a folder of prompts, and refuses a folder that is something else."""

from contextlib import suppress
from pathlib import Path

from distill.formats.recording import INDEX
from distill.util.errors import DistillError
from distill.util.files import read_json

_WEIGHTS = (".gguf", ".safetensors")
_OF_A_MODEL = ("adapter_config.json", "tokenizer.json", "tokenizer_config.json")
# ChatGPT's and Claude's exports have these beside their conversations.
_OF_AN_EXPORT = ("chat.html", "user.json", "users.json")


def files_in(folder: Path) -> list[Path]:
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    # A run holds models, so it is looked for first.
    for is_mark, kind, way in (
        (
            _marks_a_run,
            "a run's folder",
            "To train on its text, give that run as a --data of its own.",
        ),
        (_marks_a_model, "a model's folder", "A model is given as --teacher or --target."),
        (
            lambda path: path.name == INDEX,
            "a recording",
            "Give a recording as a --data of its own.",
        ),
    ):
        if mark := next(filter(is_mark, files), None):
            inside = mark.parent != folder
            what = f"{folder} holds {mark.parent}, which" if inside else str(folder)
            fix = f"Move it out of {folder}, or give" if inside else "Give"
            raise DistillError(
                f"{what} is {kind} (it has {mark.name}), and its files are not prompts. "
                f"{fix} the file that holds your prompts. {way}"
            )
    chats = [path for path in files if path.match("conversations*.json")]
    exports = {c.parent for c in chats if any(c.with_name(n).exists() for n in _OF_AN_EXPORT)}
    return [path for path in files if path in chats or exports.isdisjoint(path.parents)]


def _marks_a_run(path: Path) -> bool:
    return path.name == "run.json" and _has_key(path, "fingerprints")


def _marks_a_model(path: Path) -> bool:
    is_config = path.name == "config.json" and _has_key(path, "model_type")
    return is_config or path.name in _OF_A_MODEL or path.suffix in _WEIGHTS


def _has_key(path: Path, key: str) -> bool:
    with suppress(DistillError):
        return key in read_json(path)
    return False
