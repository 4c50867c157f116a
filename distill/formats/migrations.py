"""Each function here brings what an earlier release stored up to today's format.

A figure that the earlier release did not measure becomes null.
"""

from itertools import accumulate

from distill.formats.record import Json
from distill.util.files import digest


def migrate_run(run: Json) -> Json:
    run = {"plan": None, "held_out_rows": 0, "rounds": []} | run
    run["settings"] = {"accumulate": None, "thinking": None} | run.get("settings", {})
    run.setdefault("cache_key", digest(run["fingerprints"], run["settings"]["seed"]))
    if text := run.get("stages", {}).get("generate"):
        _without_refills(text, is_trained=bool(run["stages"].get("train")))
    if plan := run["plan"]:
        needs: Json = {"generate_until": None, "gpu_bytes": 0, "stages": []}
        run["plan"] = needs | {"ways_out": []} | plan
        run["plan"]["machine"] = {"measured": True, "workers": 1} | plan["machine"]
        run["plan"]["candidates"] = [
            needs | row if "reasons" in row else row for row in plan["candidates"]
        ]
    return run


def _without_refills(text: Json, *, is_trained: bool) -> None:
    """Text beyond the cache was once written in parts, between training, and then deleted.

    A run that is not trained yet finds its cache short of these tokens, and writes them.
    """
    refills, later = text.pop("refills", None), text.pop("later_tokens", 0)
    text["tokens"] = refills["wanted"] if refills and not is_trained else text["tokens"] + later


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
    """The cache counts what is missing from its text: the written tokens, and format 1's stride."""
    if index["format"] >= 4:
        return index
    counts = accumulate(map(len, index["shards"]))
    seals = index.get("seals") or [None] * len(index["shards"])
    shards = [
        {"lengths": lengths} | (seal or {"scripts": count})
        for lengths, seal, count in zip(index["shards"], seals, counts, strict=True)
    ]
    return {"stride": None, "vocabulary": None} | index | {"shards": shards}


def migrate_checkpoint(header: Json) -> Json:
    return {"accumulate": 1, "parts": 1, "shards": {}} | header
