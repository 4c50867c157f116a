"""Speculative decoding on llama.cpp, and measurements of it."""
