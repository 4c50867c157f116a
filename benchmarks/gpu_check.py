"""Checks everything on a GPU, and writes one report: `make gpu-check` builds it and runs this.

It runs the tests of offloading, makes a head in a short run, and races that, the stock draft and
n-grams against plain decoding. Both drafts then race in `distill serve` against llama-server.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import distill
from benchmarks.common import SIBLING, conclude
from benchmarks.race import TEMPERATURES, Track, peer_settings
from distill.data.prompts import built_in_prompts
from distill.export.cached import as_gguf
from distill.llamacpp.devices.gpus import gpus
from distill.util import machine
from distill.util.files import write_json

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LEAST = 0.97  # of plain decoding
GOAL = 2  # with a head
PEERS = ("no draft", "n-gram 3+3", "length 1, p-min 0", "length 3, p-min 0", "length 7, p-min 0.5")

Outcome = tuple[dict[str, Any], dict[str, bool]]  # figures, and whether each target was met


def tests(chosen: str) -> Outcome:
    command = [sys.executable, "-m", "pytest", "tests/offload", "-rf", "--tb=line", "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    return {"output": lines[-60:]}, {"the tests pass": not done.returncode}


def short_run(given: argparse.Namespace, target: Path, run: Path) -> Outcome:
    distill.export_gguf(given.teacher, target, quant="Q4_K_M")
    made = distill.run(target, method="eagle3", budget=given.budget, out=run, until="export")
    return {"stages": made["run"]["stages"]}, {}


def against_plain(given: argparse.Namespace, target: Path, head: Path) -> Outcome:
    drafts = {"the head": head, "the stock draft": given.stock, "lookup": "lookup"}
    options = {"limit": given.limit, "max_tokens": given.max_tokens}
    report = distill.evaluate(target, list(drafts.values()), **options)
    kept = "agreement", "cost", "speedup", "speedup_ci95", "identical", "llama_server_estimate"
    rows = {n: {k: row[k] for k in kept} for n, row in zip(drafts, report["drafts"], strict=True)}
    met = {f"{name} gives {LEAST}x": row["speedup"] >= LEAST for name, row in rows.items()}
    goal = {f"the goal of {GOAL}x is reached": rows["the head"]["speedup"] >= GOAL}
    return {"machine": report["machine"], "plain": report["plain"]} | rows | goal, met


def against_the_peer(
    given: argparse.Namespace, target: Path, draft: Path | str, kind: str
) -> Outcome:
    file = as_gguf(draft)
    prompts = [prompt.messages for prompt in built_in_prompts()[: given.limit]]
    track = Track(target, file, file, given.llama_server, prompts, given.max_tokens)
    settings = {
        name: [kind if flag == "draft-simple" else flag for flag in flags]
        for name, flags in peer_settings(file).items()
        if name in PEERS
    }
    # A card may not hold them all at once, so each in turn meets the best so far.
    best, *others = settings
    for other in others:
        best = track.heats({name: settings[name] for name in (best, other)}, 0.3, 0.6)[0]
    figures = track.against({best: settings[best]}, [])
    ratios = [figures[f"at {t}"]["over the peer"]["ratio"] for t in TEMPERATURES]
    return figures, {f"no slower than llama-server with {kind}": min(ratios) >= 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--stock", default=SIBLING)
    parser.add_argument("--budget", default="150s")
    parser.add_argument("--limit", type=int, default=12, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--tests", default="", help="as pytest's -k")
    given = parser.parse_args()
    if not (cards := [gpu.name for gpu in gpus()]):
        sys.exit("This llama-cpp-python finds no GPU. Use `make gpu-check`, which builds one.")
    report: dict[str, Any] = {"machine": machine.describe(), "gpus": cards}
    targets: dict[str, bool] = {}
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "target.gguf")
        head = Path(scratch, "run", "draft.gguf")
        race = partial(against_the_peer, given, target)
        parts: dict[str, Callable[[], Outcome]] = {
            "tests": partial(tests, given.tests),
            "run": partial(short_run, given, target, head.parent),
            "against plain decoding": partial(against_plain, given, target, head),
            "the head against llama-server": partial(race, head, "draft-eagle3"),
            "the stock draft against llama-server": partial(race, given.stock, "draft-simple"),
        }
        for name, part in parts.items():
            print(f"gpu-check: {name}", file=sys.stderr)
            began = time.monotonic()
            try:
                figures, met = part()
            except Exception:  # The report should say what failed, and have the rest.
                figures, met = {"error": traceback.format_exc()}, {f"{name} runs": False}
            report[name] = figures | {"seconds": round(time.monotonic() - began)}
            targets |= met
            write_json(given.out, report | {"targets": targets})
    conclude({"report": str(given.out)}, targets)


if __name__ == "__main__":
    main()
