"""Only this package imports `llama_cpp`. It checks whatever would otherwise abort the process."""

from distill.llamacpp.context import Context, Interrupted
from distill.llamacpp.model import Model
from distill.llamacpp.placement import Placement, place

__all__ = ["Context", "Interrupted", "Model", "Placement", "place"]
