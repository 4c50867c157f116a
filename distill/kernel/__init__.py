"""Our CPU kernel, in Python that Numba compiles.

Callers import only `building`, `kinds` and `layout`. The rest is imported by the compiler, in a
process of its own, for the one instruction set that $DISTILL_KERNEL names there.
"""
