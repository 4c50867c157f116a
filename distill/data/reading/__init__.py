"""Reads users' data from any container, as a stream of rows."""
