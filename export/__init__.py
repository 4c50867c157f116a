"""Writes models as GGUF files, and students as transformers folders."""
