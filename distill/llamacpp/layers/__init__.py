"""Leaves out some of a model's layers, in three ways.

`bypass` tries any layers of a loaded model, and saves no time. `cutting` writes a new file.
`skipping` loads a faster model on the whole one's own pages, or else from such a file.
"""
