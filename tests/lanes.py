"""Shares out cores and files among pytest's workers. OpenMP's threads spin on shared cores.

It is a plugin, so that it runs before OpenMP is loaded and counts them.
"""

import os
from collections import Counter

_LONG_WITH_FEW_TESTS = {"test_distributed", "test_pipeline"}

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    lanes = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % lanes :: lanes])


def pytest_collection_modifyitems(items):
    """Long files start first, so that the workers end together."""
    tests = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.stem not in _LONG_WITH_FEW_TESTS, -tests[item.path]))
