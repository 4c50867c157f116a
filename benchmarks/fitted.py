"""Holds a run that was fitted to a model or a text to its plan, and to the drafts it should beat.

Usage: python -m benchmarks.fitted PROMPTS TARGET LEAST_RATIO RUN_FOLDER RIVAL...
"""

import sys
from pathlib import Path

import distill
from benchmarks.common import conclude
from distill.formats.rundir import stored_run

AGREEMENT_ERROR = 0.07
KEPT = "agreement", "agreement_ci95", "speedup", "identical"


def main(prompts: str | Path, target: str | Path, least: str, run: str, *rivals: str) -> None:
    state = stored_run(Path(run))
    if not (state and state.plan and rivals):
        raise SystemExit(__doc__)
    thinking, planned = state.settings.thinking, state.plan.agreement
    rows, met = {}, {}
    for name in rivals:  # A report has intervals only for its fastest draft's leads.
        report = distill.evaluate(target, [run, name], prompts=prompts, thinking=thinking)
        ours, theirs = report["drafts"]
        ratio = ours["speedup"] / theirs["speedup"]
        lead = report["leads"].get(theirs["name"]) if report["best"] == ours["name"] else None
        rows[name] = {
            "ours": {key: ours[key] for key in KEPT},
            "theirs": {key: theirs[key] for key in KEPT},
            "ratio": ratio,
            "ci95": lead,
            "steal": report["machine"]["steal"],
        }
        met[f"{least}x over {name}"] = bool(lead) and lead[0] > 1 and ratio >= float(least)
        met["the plan's agreement"] = abs(planned - ours["agreement"]) <= AGREEMENT_ERROR
    conclude({"planned agreement": planned} | rows, met)


if __name__ == "__main__":
    main(*sys.argv[1:])
