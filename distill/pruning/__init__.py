"""Cuts a model down and repairs it, for `distill prune` and for the `prune` method."""
