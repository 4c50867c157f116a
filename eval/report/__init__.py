"""These modules put a report into tables, words, a page and a model card."""
