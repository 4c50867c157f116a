"""Cuts a teacher down to a student: measure, choose, repair."""
