"""Keeps what a run derives from the user's prompts from other users."""

from collections.abc import Iterator
from contextlib import contextmanager

from distill.pipeline.job import Job
from distill.util.privacy import make_private, private_folder

_FROM_MEASURING = ("report.json", "report.html", "README.md", "README.new.md")
_FROM_TRAINING = (
    *("run.json", "cache", "untrained", "student", "start-*"),
    *("checkpoint*.safetensors", "checkpoint-*.shards", "draft.gguf", "fastest.gguf"),
    *("metrics.jsonl", "logs", "audition"),
)


@contextmanager
def kept_private(job: Job) -> Iterator[None]:
    """The closed folder guards the files as they are written. Their own modes go with a copy."""
    folder = job.config.folder
    patterns: tuple[str, ...] = _FROM_MEASURING if job.is_report_private else ()
    if job.sources.are_private:
        private_folder(folder)
        patterns += _FROM_TRAINING

    def close_files() -> None:
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            make_private(path)

    close_files()  # An older release left them open.
    try:
        yield
    finally:
        close_files()
