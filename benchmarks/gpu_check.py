"""Checks everything on a GPU, and writes one report: `make gpu-check` builds it and runs this.

It makes a head for a small real target, and pads that target to a large one's cost. The parts that
matter most come first, and each prints its figures as it ends. Local files need no network.
"""

import argparse
import json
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
from benchmarks.padding import SIZES, pad, padded_tensors
from benchmarks.race import TEMPERATURES, Track, peer_settings
from distill.data.prompts import built_in_prompts
from distill.export.cached import as_gguf
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp.devices.gpus import gpus
from distill.util import machine
from distill.util.files import write_json

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LEAST = 0.97  # of plain decoding
GOAL = 3  # with a head
LEAD = 1.05  # over llama-server's best
ROOM = 2.4  # times a target's bytes, since two servers hold it at once
PEERS = ("no draft", "n-gram 3+3", "length 1, p-min 0", "length 3, p-min 0", "length 7, p-min 0.5")

Outcome = tuple[dict[str, Any], dict[str, bool]]  # figures, and whether each target was met


def tests(chosen: str) -> Outcome:
    command = [sys.executable, "-m", "pytest", "tests/offload", "-rf", "--tb=line", "-k", chosen]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    return {"output": lines[-60:]}, {"the tests pass": not done.returncode}


def short_run(given: argparse.Namespace, target: Path, run: Path) -> Outcome:
    if Path(given.teacher).is_file():
        target.symlink_to(Path(given.teacher).resolve())
    else:
        distill.export_gguf(given.teacher, target, quant="Q4_K_M")
    made = distill.run(target, method="eagle3", budget=given.budget, out=run, until="export")
    writing, training = (made["run"]["stages"][name] for name in ("generate", "train"))
    return {
        "writing, tokens a second": writing["tokens_per_second"],
        "training, tokens a second": training["tokens"] / training["seconds"],
        "agreement": training["agreement"],
    }, {}


def padded(small: Path, size: str, check: Callable[[Path], Outcome]) -> Outcome:
    """Checks the target at the cost of that size, if the card has room."""
    path = small.with_stem(size)
    needed = ROOM * sum(t.size for t in padded_tensors(GGUFFile(small), SIZES[size]).values())
    if needed > sum(gpu.free for gpu in gpus()):
        return {"left out": f"it needs {needed / 2**30:.0f} GiB"}, {}
    if not path.exists():
        pad(small, path, SIZES[size])
    return check(path)


def against_plain(given: argparse.Namespace, head: Path, target: Path) -> Outcome:
    drafts = {"the head": head, "the stock draft": given.stock, "lookup": "lookup"}
    options = {"limit": given.limit, "max_tokens": given.max_tokens}
    report = distill.evaluate(target, list(drafts.values()), **options)
    kept = "agreement", "cost", "speedup", "speedup_ci95", "identical", "llama_server_estimate"
    rows = {n: {k: row[k] for k in kept} for n, row in zip(drafts, report["drafts"], strict=True)}
    met = {f"{name} gives {LEAST}x": row["speedup"] >= LEAST for name, row in rows.items()}
    goal = {f"the goal of {GOAL}x is reached": rows["the head"]["speedup"] >= GOAL}
    return {"machine": report["machine"], "plain": report["plain"]} | rows | goal, met


def against_the_peer(
    given: argparse.Namespace, draft: Path | str, kind: str, target: Path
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
    return figures, {f"{LEAD}x of llama-server": min(ratios) >= LEAD}


def parts_of(given: argparse.Namespace, scratch: Path) -> dict[str, Callable[[], Outcome]]:
    target, head = scratch / "target.gguf", scratch / "run" / "draft.gguf"
    checks = {
        "the head against llama-server": partial(against_the_peer, given, head, "draft-eagle3"),
        "against plain decoding": partial(against_plain, given, head),
        "the stock draft against llama-server": partial(
            against_the_peer, given, given.stock, "draft-simple"
        ),
    }
    races = [
        {
            f"{size or 'unpadded'}, {name}": partial(padded, target, size, check)
            if size
            else partial(check, target)
            for name, check in checks.items()
        }
        for size in given.sizes or [""]
    ]
    parts = {"run": partial(short_run, given, target, head.parent), **races[0]}
    parts["tests"] = partial(tests, given.tests)
    return parts | {name: part for race in races[1:] for name, part in race.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--stock", default=SIBLING)
    parser.add_argument("--budget", default="120s")
    parser.add_argument(
        "--sizes",
        nargs="*",
        choices=SIZES,
        default=list(SIZES),
        help="or none, for the target as it is",
    )
    parser.add_argument("--minutes", type=float, default=8, help="no part starts after so many")
    parser.add_argument("--limit", type=int, default=8, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--tests", default="", help="as pytest's -k")
    given = parser.parse_args()
    if not (cards := [gpu.name for gpu in gpus()]):
        sys.exit("This llama-cpp-python finds no GPU. Use `make gpu-check`, which builds one.")
    report: dict[str, Any] = {"machine": machine.describe(), "gpus": cards}
    targets: dict[str, bool] = {}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        for name, part in parts_of(given, Path(scratch)).items():
            began = time.monotonic()
            try:
                is_late = began - start > 60 * given.minutes
                figures, met = ({"left out": "no time was left"}, {}) if is_late else part()
            except Exception:  # The report should say what failed, and have the rest.
                figures, met = {"error": traceback.format_exc()}, {"it runs": False}
            report[name] = figures | {"seconds": round(time.monotonic() - began)}
            print(f"gpu-check: {name}: {json.dumps(report[name])}", file=sys.stderr, flush=True)
            targets |= {f"{name}: {bound}": is_met for bound, is_met in met.items()}
            write_json(given.out, report | {"targets": targets})
    conclude({"report": str(given.out)}, targets)


if __name__ == "__main__":
    main()
