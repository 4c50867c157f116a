"""Reaches llama.cpp and ggml where llama-cpp-python does not."""
