"""Measures which layers, heads and neurons a model can best do without."""
