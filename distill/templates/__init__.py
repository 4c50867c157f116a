"""Turns a conversation into the text that a model reads, with its tools and thinking."""
