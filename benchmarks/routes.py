"""Every route to a draft for one target: at a fixed length of 3, and with the controller.

Usage: python -m benchmarks.routes TARGET PROMPTS LIMIT MAX_TOKENS DRAFT...
"""

import sys

import distill
from benchmarks.common import conclude

FIXED = ("kind", "agreement", "agreement_ci95", "tokens_per_step", "speedup", "cost", "break_even")
CONTROLLED = ("speedup", "speedup_ci95", "model_share", "identical")


def main(target: str, prompts: str, limit: str, max_tokens: str, *drafts: str) -> None:
    options = {"prompts": prompts, "limit": int(limit), "max_tokens": int(max_tokens)}
    fixed, auto = (distill.evaluate(target, drafts, draft_max=n, **options) for n in (3, None))
    figures, targets = {}, {}
    for three, free in zip(fixed["drafts"], auto["drafts"], strict=True):
        figures[name := three["name"]] = {
            "MiB": three["weight_bytes"] / 2**20,
            "at 3": {key: three[key] for key in FIXED},
            "auto": {key: free[key] for key in CONTROLLED},
        }
        if three["kind"] in ("self", "translated", "medusa"):
            targets[f"{name}: 1.2 tokens a step"] = three["tokens_per_step"] >= 1.2
        targets[f"{name}: 0.97x with the controller"] = free["speedup"] >= 0.97
    steal = max(report["machine"]["steal"] for report in (fixed, auto))
    plain = auto["plain"]["tokens_per_second"]
    conclude(
        {"plain": plain, "ceiling": auto["machine"]["ceiling"], "steal": steal, **figures}, targets
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
