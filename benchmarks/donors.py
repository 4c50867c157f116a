"""Holds a run for a target with no sibling to its plan, and to the drafts that need no run.

Usage: python -m benchmarks.donors PROMPTS TARGET RUN_FOLDER [LIMIT]
"""

import sys
from pathlib import Path

import distill
from benchmarks.common import conclude
from distill.formats.rundir import DRAFT, run_draft, stored_run
from distill.methods import heads

TIE = 0.98  # Timings closer than this differ only by noise.
AGREEMENT_ERROR = 0.05
SPEEDUP_ERROR = 0.15


def main(prompts: str | Path, target: str | Path, run: str | Path, limit: str = "26") -> None:
    state = stored_run(Path(run))
    if not (state and state.plan):
        raise SystemExit(f"{run} holds no run.")
    plan = state.plan
    # A head's source is the teacher, so its rival is the best donor that the plan passed over.
    donor = plan.ready[0].source if plan.method in heads() else plan.source
    drafts = {"the run": str(run), "the donor": donor, "lookup": "lookup"}
    if run_draft(run, fastest=True) != run_draft(run):
        drafts[DRAFT] = str(run_draft(run))
    options = {"prompts": prompts, "limit": int(limit), "thinking": state.settings.thinking}
    report = distill.evaluate(target, list(drafts.values()), **options)  # type: ignore[arg-type]
    kept = "agreement", "agreement_ci95", "speedup", "speedup_ci95", "identical"
    rows = {
        name: {key: draft[key] for key in kept}
        for name, draft in zip(drafts, report["drafts"], strict=True)
    }
    own = rows["the run"]
    figures = {
        "prompts": report["prompts"],
        "steal": report["machine"]["steal"],
        "plain tokens a second": report["plain"]["tokens_per_second"],
        "the plan": {"agreement": plan.agreement, "speedup": plan.speedup},
    }
    targets = {
        f"no slower than {name}": own["speedup"] >= TIE * rows[name]["speedup"]
        for name in ("the donor", "lookup")
    }
    targets["the plan's agreement"] = abs(plan.agreement - own["agreement"]) <= AGREEMENT_ERROR
    targets["the plan's speed-up"] = abs(plan.speedup / own["speedup"] - 1) <= SPEEDUP_ERROR
    conclude(figures | rows, targets)


if __name__ == "__main__":
    main(*sys.argv[1:])
