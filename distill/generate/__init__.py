"""The teacher writes the training text, many sequences at once."""
