"""Chooses what to make, and how to pack it, by the speed that it should give here."""
