"""The only importer of `llama_cpp`. It checks whatever would otherwise abort the process."""

from distill.llamacpp.chain import Chain
from distill.llamacpp.context import Context, Interrupted
from distill.llamacpp.head import HeadContext
from distill.llamacpp.library import QUANTS, gpu_layers_for, quantise
from distill.llamacpp.model import MEDUSA, Model
from distill.llamacpp.spelling import Spelling
from distill.llamacpp.states import SHOW_STATES
from distill.llamacpp.trimmed import HEAD_TOKENS, TRIMMABLE, TrimmedContext

__all__ = [
    "HEAD_TOKENS",
    "MEDUSA",
    "QUANTS",
    "SHOW_STATES",
    "TRIMMABLE",
    "Chain",
    "Context",
    "HeadContext",
    "Interrupted",
    "Model",
    "Spelling",
    "TrimmedContext",
    "gpu_layers_for",
    "quantise",
]
