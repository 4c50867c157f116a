"""Turns a conversation into a prompt and a grammar, and an answer into thoughts, text and calls."""
