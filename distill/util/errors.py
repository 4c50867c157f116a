"""Users are meant to see these exceptions, and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


class DistillError(Exception):
    """The input or the machine won't do. The message names the cause and the fix."""


class BadValue(DistillError, ValueError):
    """This is raised where code that was written for llama-cpp-python catches ValueError."""


class Damaged(DistillError):
    """A file is not as it was written."""


class CacheFull(DistillError):
    """The slots that share a KV cache have filled it."""


class FileChanged(DistillError):
    """A model's file was written over while it was in use."""


class Unsupported(DistillError):
    """llama.cpp may run this model, but we can't take it apart."""


class WrongTarget(DistillError):
    """A head was given a target that it was not trained for."""

    def __init__(self, target: object, head: object, problems: list[str]) -> None:
        super().__init__(
            f"{head} can't draft for {target}: {'; '.join(problems)}.\n"
            "A head serves only its own target. Make a draft for this one with: distill run"
        )


class DoesNotFit(DistillError):
    def __init__(self, plan: dict[str, Any]) -> None:
        ways = "".join(f"\n  - {way}" for way in plan["ways_out"])
        super().__init__(f"this run {', and '.join(plan['reasons'])}. The ways out:{ways}")
        self.plan = plan


@contextmanager
def as_bad_value() -> Iterator[None]:
    try:
        yield
    except DistillError as error:
        raise BadValue(error) from None


_EXTRAS = {
    "train": ("torch", "transformers", "safetensors", "httpx"),
    "data": ("datasets",),
    "serve": ("fastapi", "sse_starlette", "uvicorn"),
}


def require_extra(extra: str, job: str) -> None:
    missing = [name for name in _EXTRAS[extra] if not find_spec(name)]
    if missing:
        raise DistillError(
            f"{job} needs {', '.join(missing)}. "
            f"Install the {extra} extra: pip install 'draftsmith[{extra}]'"
        )
