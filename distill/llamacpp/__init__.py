"""The only importer of `llama_cpp`. It checks whatever would otherwise abort the process."""

from distill.llamacpp.chain import Chain
from distill.llamacpp.context import Context, Interrupted
from distill.llamacpp.library import QUANTS, gpu_layers_for, quantise
from distill.llamacpp.model import Model

__all__ = ["QUANTS", "Chain", "Context", "Interrupted", "Model", "gpu_layers_for", "quantise"]
