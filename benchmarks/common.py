"""What the benchmarks share."""

import json
import sys
from typing import Any, NoReturn

from distill.llamacpp import kernel
from distill.util import machine

SIBLING = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conclude(figures: dict[str, Any], targets: dict[str, bool]) -> NoReturn:
    """Prints the figures, and exits 1 if a target was missed."""
    where = {"machine": machine.describe(), "kernel": kernel.in_use()}
    print(json.dumps({**where, **figures, "targets": targets}, indent=2))
    sys.exit(0 if all(targets.values()) else 1)
