"""The one exception that users are meant to see."""

from importlib.util import find_spec


class DistillError(Exception):
    """The input or the machine won't do. The message names the cause and the fix."""


def require_training_extra(job: str) -> None:
    missing = [name for name in ("torch", "transformers", "safetensors") if not find_spec(name)]
    if missing:
        raise DistillError(
            f"{job} needs {', '.join(missing)}. "
            "Install the train extra, from the project's folder: pip install '.[train]'"
        )
