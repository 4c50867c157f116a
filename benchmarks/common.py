"""What the benchmarks share."""

import json
import sys
from typing import Any, NoReturn

import numpy as np

from distill.llamacpp import kernel
from distill.util import machine

SIBLING = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conclude(figures: dict[str, Any], targets: dict[str, bool]) -> NoReturn:
    """Prints the figures, and exits 1 if a target was missed."""
    where = {"machine": machine.describe(), "kernel": kernel.in_use()}
    print(json.dumps({**where, **figures, "targets": targets}, indent=2))
    sys.exit(0 if all(targets.values()) else 1)


def share(parts: np.ndarray, counts: np.ndarray) -> list[float]:
    """Gives the share of all tokens, and its 95% interval over prompts."""
    draws = np.random.default_rng(0).integers(len(counts), size=(2000, len(counts)))
    bounds = np.quantile(parts[draws].sum(1) / counts[draws].sum(1), [0.025, 0.975])
    return [round(float(x), 3) for x in (parts.sum() / counts.sum(), *bounds)]
