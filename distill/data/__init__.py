"""These modules read a user's prompts, and split them for training and measuring."""
