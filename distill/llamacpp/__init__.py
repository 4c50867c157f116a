"""Only this package imports `llama_cpp`. It checks whatever would otherwise abort the process."""

from distill.llamacpp.context import Context, Interrupted
from distill.llamacpp.model import Model
from distill.llamacpp.placement import Placement, place
from distill.llamacpp.recurrent import open_context

__all__ = ["Context", "Interrupted", "Model", "Placement", "open_context", "place"]
