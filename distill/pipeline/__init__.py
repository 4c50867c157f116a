"""`pipeline.py` runs the stages of a run in order, and each stage has a file beside it."""
