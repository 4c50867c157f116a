"""Holds the parts of a speculative step. The loop that joins them is in `engine/engine.py`."""
