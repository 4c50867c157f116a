"""These modules read and write what is on disk."""
