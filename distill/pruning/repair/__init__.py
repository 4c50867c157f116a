"""Restores what a cut has harmed."""
