"""Puts a student's weights on llama.cpp's 4-bit and 5-bit grids, and keeps its predictions."""
