"""This is the speculative decoder. Start with `decoder.py`, which holds its loop."""
