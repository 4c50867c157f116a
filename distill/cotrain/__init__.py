"""A draft that is trained beside its target, on the same batches."""
