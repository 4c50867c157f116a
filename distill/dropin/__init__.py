"""Puts speculative decoding behind llama-cpp-python's own interfaces."""
