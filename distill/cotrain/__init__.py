"""Trains a draft beside its target, on the same batches."""
