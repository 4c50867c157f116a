"""Chooses what to make by the speed that it should give here."""
