"""Only this package imports `llama_cpp`. It checks whatever would otherwise abort the process."""

from distill.llamacpp.contexts import Layout, Slot, feed_each, open_apart, open_plain, open_slot
from distill.llamacpp.devices.placement import Placement, place
from distill.llamacpp.model import Model

__all__ = [
    "Layout",
    "Model",
    "Placement",
    "Slot",
    "feed_each",
    "open_apart",
    "open_plain",
    "open_slot",
    "place",
]
