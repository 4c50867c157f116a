"""Gives each of pytest's workers its own cores, since OpenMP's threads spin on shared ones.

It is a plugin, so that it runs before OpenMP is loaded and counts them.
"""

import os

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    lanes = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % lanes :: lanes])
