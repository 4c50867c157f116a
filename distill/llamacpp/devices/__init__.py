"""Decides where a model and its cache go."""
