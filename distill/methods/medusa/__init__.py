"""Medusa heads draft from the target's last hidden state."""
