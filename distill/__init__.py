"""Makes and measures speculative-decoding drafts for llama.cpp. Only these names are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distill.errors import DistillError

if TYPE_CHECKING:
    from distill.commands.check import check_draft
    from distill.commands.evaluate import evaluate
    from distill.commands.export import export_gguf
    from distill.commands.prune import prune_model
    from distill.commands.run import run

__all__ = ["DistillError", "check_draft", "evaluate", "export_gguf", "prune_model", "run"]

_COMMANDS = {
    "check_draft": "check",
    "evaluate": "evaluate",
    "export_gguf": "export",
    "prune_model": "prune",
    "run": "run",
}


def __getattr__(name: str) -> Any:
    """Commands load on first use, so that `import distill` and `--help` are quick."""
    if name not in _COMMANDS:
        raise AttributeError(f"module 'distill' has no attribute {name!r}")
    return getattr(import_module(f"distill.commands.{_COMMANDS[name]}"), name)
