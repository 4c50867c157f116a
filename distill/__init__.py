"""Makes and measures speculative-decoding drafts for llama.cpp. Only these names are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distill.util.errors import DistillError, require_extra

if TYPE_CHECKING:
    from distill.commands.chat import chat
    from distill.commands.check import check_draft
    from distill.commands.evaluate import evaluate
    from distill.commands.export import export_gguf
    from distill.commands.plan import plan_run
    from distill.commands.prune import prune_model
    from distill.commands.run import run
    from distill.commands.serve import serve
    from distill.cotrain.callback import DraftCallback as DraftCallback
    from distill.cotrain.cotrainer import CoTrainer as CoTrainer
    from distill.dropin.gguf_draft import GGUFDraft
    from distill.dropin.llama import Llama

# Without the two that need torch, so that `import *` works in the base install.
__all__ = [
    "DistillError",
    "GGUFDraft",
    "Llama",
    "chat",
    "check_draft",
    "evaluate",
    "export_gguf",
    "plan_run",
    "prune_model",
    "run",
    "serve",
]

_HOMES = {
    "CoTrainer": "cotrain.cotrainer",
    "DraftCallback": "cotrain.callback",
    "GGUFDraft": "dropin.gguf_draft",
    "Llama": "dropin.llama",
    "chat": "commands.chat",
    "check_draft": "commands.check",
    "evaluate": "commands.evaluate",
    "export_gguf": "commands.export",
    "plan_run": "commands.plan",
    "prune_model": "commands.prune",
    "run": "commands.run",
    "serve": "commands.serve",
}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that `import distill` and `--help` are quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'distill' has no attribute {name!r}")
    if _HOMES[name].startswith("cotrain"):
        require_extra("train", "co-training")
    return getattr(import_module(f"distill.{_HOMES[name]}"), name)
