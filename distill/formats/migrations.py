"""Each function here brings what an earlier release stored up to today's format.

So far a release has only added keys. One that the earlier release did not measure becomes null.
"""

from distill.formats.record import Json


def migrate_run(run: Json) -> Json:
    run = {"plan": None, "held_out_rows": 0, "rounds": []} | run
    run["settings"] = {"accumulate": None, "thinking": None} | run.get("settings", {})
    if plan := run["plan"]:
        needs: Json = {"generate_until": None, "gpu_bytes": 0, "stages": []}
        run["plan"] = needs | {"ways_out": []} | plan
        run["plan"]["machine"] = {"measured": True, "workers": 1} | plan["machine"]
        run["plan"]["candidates"] = [
            needs | row if "reasons" in row else row for row in plan["candidates"]
        ]
    return run


def migrate_report(report: Json) -> Json:
    """The `run` section is dropped, because it is always made afresh from `run.json`."""
    added = dict.fromkeys(("kind", "cost", "weight_bytes", "break_even"))
    return {key: value for key, value in report.items() if key != "run"} | {
        "tied": report["tied"] if "tied" in report else _overlapping(report),
        "machine": {"verify": None, "ceiling": None} | report.get("machine", {}),
        "drafts": [added | draft for draft in report.get("drafts", [])],
    }


def _overlapping(report: Json) -> list[str]:
    """Without each prompt's times, a draft ties where its interval meets the best one's."""
    drafts = {draft["name"]: draft["speedup_ci95"] for draft in report.get("drafts", [])}
    best = drafts.pop(report.get("best"), None)
    return [name for name, (_, high) in drafts.items() if best and high >= best[0]]


def migrate_cache(index: Json) -> Json:
    """Without a `stride`, the cache works it out from its text, as format 1 did."""
    return {"stride": None, "seals": [None] * len(index["shards"])} | index


def migrate_checkpoint(header: Json) -> Json:
    return {"accumulate": 1, "parts": 1} | header
