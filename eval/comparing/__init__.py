"""Compares a cut model with its teacher, by what each can do."""
