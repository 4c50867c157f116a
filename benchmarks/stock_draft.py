"""Holds a run's draft to SmolLM2-135M as it comes, at its best ordinary quantisation.

Heats choose that quantisation, and `distill eval` then races the two. With --llama-server, they
race in stock llama-server too, each at its best length.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import distill
from benchmarks.common import SIBLING, conclude
from benchmarks.race import TEMPERATURES, Results, Track, lap, peer_settings, ratio
from distill.data.prompts import read_prompts
from distill.formats.rundir import run_draft
from distill.util.files import cache_home

QUANTS = ("Q8_0", "Q5_0", "Q4_K_M", "Q4_0")
HEATS = 6  # prompts
TIE = 0.98  # Timings closer than this differ only by noise.


def stock_files(model: str) -> dict[str, Path]:
    files = {q: cache_home() / "stock" / f"{Path(model).name}-{q}.gguf" for q in QUANTS}
    for quant, path in files.items():
        if not path.exists():
            distill.export_gguf(model, path, quant=quant)
    return files


def best_stock(
    evaluate: Callable[..., Any], stock: dict[str, Path]
) -> tuple[dict[str, float], str]:
    """Gives each quantisation's speed-up in the heats, and the winner."""
    rows = evaluate(list(stock.values()), limit=HEATS)["drafts"]
    heats = {quant: row["speedup"] for quant, row in zip(stock, rows, strict=True)}
    return heats, max(heats, key=heats.__getitem__)


def in_our_decoder(given: argparse.Namespace, stock: dict[str, Path]) -> dict[str, Any]:
    evaluate = partial(distill.evaluate, given.target, prompts=given.prompts)
    heats, best = best_stock(evaluate, stock)
    figures: dict[str, Any] = {"heats": heats, "stock": best}
    kept = "agreement", "cost", "speedup", "tokens_per_second", "identical"
    for temperature in TEMPERATURES:
        report = evaluate([given.run, stock[best]], limit=given.limit, temperature=temperature)
        ours, theirs = report["drafts"]
        figures[f"at {temperature}"] = {
            "ours": {key: ours[key] for key in kept},
            "stock": {key: theirs[key] for key in kept},
            "ratio": ours["speedup"] / theirs["speedup"],
            "ci95": report["leads"].get(theirs["name"]),  # None unless ours is the faster.
            "steal": report["machine"]["steal"],
        }
    return figures


def in_llama_server(given: argparse.Namespace, stock: dict[str, Path]) -> dict[str, Any]:
    draft = Path(run_draft(given.run))
    prompts = [prompt.messages for prompt in read_prompts(given.prompts)[: given.limit // 2]]
    track = Track(given.target, draft, draft, given.llama_server, prompts, 96)

    def settings(files: dict[str, Path]) -> dict[str, list[object]]:
        lengths = "length 1, p-min 0", "length 3, p-min 0"
        return {f"{q}, {n}": peer_settings(f)[n] for q, f in files.items() for n in lengths}

    best = {}
    for entrants in (settings({"ours": draft}), settings(stock)):
        winner = track.heats(entrants, 0.3, 0.45, 0.6)[0]
        best[winner] = entrants[winner]
    results: Results = defaultdict(list)
    with ExitStack() as servers:
        askers = {name: track.peer(servers, flags) for name, flags in best.items()}
        steal = max(lap(askers, prompt, 0, track.max_tokens, results) for prompt in prompts)
    return {"settings": list(best), "steal": steal} | ratio(
        *(results[name, 0] for name in best), whole=False
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"prompts": Path, "target": Path, "run": Path, "least": float}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--stock", default=SIBLING)
    parser.add_argument("--limit", type=int, default=26)
    parser.add_argument("--llama-server")
    given = parser.parse_args()
    stock = stock_files(given.stock)
    figures = in_our_decoder(given, stock)
    met = {}
    for temperature in TEMPERATURES:
        row = figures[f"at {temperature}"]
        clear = bool(row["ci95"]) and row["ci95"][0] > 1
        met[f"{given.least}x at {temperature}"] = clear and row["ratio"] >= given.least
    if given.llama_server:
        figures["in llama-server"] = row = in_llama_server(given, stock)
        met["no slower in llama-server"] = row["ratio"] >= TIE
    conclude(figures, met)


if __name__ == "__main__":
    main()
