"""Attention, for any number of tokens.

A token's result depends neither on its batch nor on the order of the cache's cells, which side
branches shuffle. Scores are summed along a head, where the order is fixed. Sums over cells are
exact, because every term is first rounded to one grid.
"""
