"""The one exception that users are meant to see."""

from importlib.util import find_spec


class DistillError(Exception):
    """The input or the machine won't do. The message names the cause and the fix."""


class BadValue(DistillError, ValueError):
    """Where code written for llama-cpp-python catches ValueError."""


_EXTRAS = {
    "train": ("torch", "transformers", "safetensors", "urllib3"),
    "serve": ("fastapi", "uvicorn"),
}


def require_extra(extra: str, job: str) -> None:
    missing = [name for name in _EXTRAS[extra] if not find_spec(name)]
    if missing:
        raise DistillError(
            f"{job} needs {', '.join(missing)}. "
            f"Install the {extra} extra, from the project's folder: pip install '.[{extra}]'"
        )
