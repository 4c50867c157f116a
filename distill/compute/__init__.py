"""Runs models on torch, with one block that serves every family."""
