"""Tokenises, spells and compares vocabularies."""
