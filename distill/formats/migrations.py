"""Each function here brings what an earlier release stored up to today's format.

So far a release has only added keys. One that the earlier release did not measure becomes null.
"""

from distill.formats.record import Json
from distill.util.files import digest


def migrate_run(run: Json) -> Json:
    run = {"plan": None, "held_out_rows": 0, "rounds": []} | run
    run["settings"] = {"accumulate": None, "thinking": None} | run.get("settings", {})
    run.setdefault("cache_key", digest(run["fingerprints"], run["settings"]["seed"]))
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
        "leads": report["leads"] if "leads" in report else _widest_leads(report),
        "machine": {"verify": None, "ceiling": None} | report.get("machine", {}),
        "drafts": [added | draft for draft in report.get("drafts", [])],
    }


def _widest_leads(report: Json) -> Json:
    """Each prompt's times were not kept, so only the drafts' own intervals bound a lead."""
    drafts = {draft["name"]: draft["speedup_ci95"] for draft in report.get("drafts", [])}
    if not (best := drafts.pop(report.get("best"), None)):
        return {}
    return {
        name: [best[0] / max(high, 0.01), best[1] / max(low, 0.01)]
        for name, (low, high) in drafts.items()
    }


def migrate_cache(index: Json) -> Json:
    """Without a `stride`, the cache works it out from its text, as format 1 did."""
    return {"stride": None, "seals": [None] * len(index["shards"])} | index


def migrate_checkpoint(header: Json) -> Json:
    return {"accumulate": 1, "parts": 1} | header
