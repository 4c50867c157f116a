"""Leaves out some of a model's layers."""
