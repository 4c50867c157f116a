"""Times all that a user calls, on a small input and on one ten times larger, beside its peer.

SMALL and LARGE are transformers models of one family, about tenfold apart. CHAT has tools and
infill tokens. PATTERN picks cases by name. Linux only.

Usage: python -m benchmarks.calls SMALL LARGE CHAT LLAMA_SERVER LLAMA_CPP_SOURCE [PATTERN]
"""

import re
import sys
import tempfile
from pathlib import Path

from benchmarks.calls import commands, library, routes
from benchmarks.calls.cases import Bench, compare, verdicts
from benchmarks.common import conclude
from distill.util.progress import note


def main(small: str, large: str, chat: str, server: str, source: str, pattern: str = "") -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(small, large, chat, server, Path(source), Path(scratch))
        for group in (commands, routes, library):
            for case in group.cases(bench):
                if re.search(pattern, case.name):
                    figures[case.name] = compare(case)
                    note(f"{case.name}: {figures[case.name]}")
    targets = {
        f"{name}: {target}": met
        for name, row in figures.items()
        for target, met in verdicts(row).items()
    }
    conclude(figures, targets)


if __name__ == "__main__":
    main(*sys.argv[1:])
