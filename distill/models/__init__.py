"""These modules find a user's model, and read its weights."""
