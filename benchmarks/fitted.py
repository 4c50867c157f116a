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
    if not (state and state.plan):
        raise SystemExit(f"{run} holds no run.")
    thinking = state.settings.thinking
    report = distill.evaluate(target, [run, *rivals], prompts=prompts, thinking=thinking)
    ours, *others = report["drafts"]
    rows = {run: {key: ours[key] for key in KEPT} | {"planned agreement": state.plan.agreement}}
    met = {"the plan's agreement": abs(state.plan.agreement - ours["agreement"]) <= AGREEMENT_ERROR}
    for name, theirs in zip(rivals, others, strict=True):
        ratio = ours["speedup"] / theirs["speedup"]
        lead = report["leads"].get(theirs["name"]) if report["best"] == ours["name"] else None
        rows[name] = {key: theirs[key] for key in KEPT} | {"our ratio": ratio, "ci95": lead}
        met[f"{least}x over {name}"] = bool(lead) and lead[0] > 1 and ratio >= float(least)
    conclude({"prompts": report["prompts"], "steal": report["machine"]["steal"]} | rows, met)


if __name__ == "__main__":
    main(*sys.argv[1:])
