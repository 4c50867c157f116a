"""`distill prune` has stages of its own, which resume from a hidden folder beside its output."""
