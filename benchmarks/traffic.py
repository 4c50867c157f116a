"""Measures what a server learns from one narrow task, and what recording it costs.

Three servers answer the same requests with a general draft: as they come, recording, and with
earlier answers to draft from. A run then trains on the recording, and its draft races the general
one on requests that no server saw. The requests are model-written.
"""

import argparse
import json
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import distill
from benchmarks.common import conclude
from benchmarks.race import Results, lap, ratio
from benchmarks.servers import ask, serving
from distill.templates.template import Messages

MAX_TOKENS = 64
MOST_COST = 0.03

_THINGS = (
    "kettle", "desk lamp", "rucksack", "bicycle pump", "keyboard", "raincoat", "frying pan",
    "bookshelf", "pair of boots", "camera bag", "garden hose", "alarm clock",
)  # fmt: skip
_TROUBLES = (
    "came with a crack in it", "has not arrived after three weeks", "is the wrong colour",
    "was charged to my card twice", "stopped working on the second day", "is missing a part",
    "went to my old address", "is much smaller than in the picture",
)  # fmt: skip
_WISHES = (
    "I would like my money back.", "Can you send another?", "What should I do now?",
    "I need it by Friday.", "Please cancel the order.",
)  # fmt: skip


def requests() -> list[Messages]:
    """They all differ, and come in a fixed order."""
    found = [
        [{"role": "user", "content": f'Reply for the shop to this: "My {thing} {trouble}. {wish}"'}]
        for thing, trouble, wish in product(_THINGS, _TROUBLES, _WISHES)
    ]
    Random(0).shuffle(found)
    return found


def served(target: Path, draft: Path, recording: Path, prompts: list[Messages]) -> dict[str, Any]:
    command = [sys.executable, "-m", "distill", "serve", "--target", target, "--draft", draft]
    settings: dict[str, list[object]] = {
        "plain": [],
        "recording": ["--record", recording],
        "history": ["--history", 32768],
    }
    results: Results = defaultdict(list)
    with ExitStack() as servers:
        askers = {
            name: partial(ask, servers.enter_context(serving([*command, *flags])))
            for name, flags in settings.items()
        }
        steal = max(lap(askers, prompt, 0, MAX_TOKENS, results) for prompt in prompts)
    return {"steal": steal} | {
        name: ratio(results[name, 0], results["plain", 0], whole=False)
        for name in ("recording", "history")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("general", type=Path, help="a run's folder")
    parser.add_argument("folder", type=Path, help="a new one, for the recording and its run")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--held-out", type=int, default=30)
    parser.add_argument("--budget", default="6m")
    given = parser.parse_args()
    given.folder.mkdir(parents=True)
    recording, run, held_out = (given.folder / n for n in ("recording", "run", "held-out.jsonl"))
    prompts = requests()
    lines = (json.dumps({"messages": messages}) + "\n" for messages in prompts[: given.held_out])
    held_out.write_text("".join(lines))
    seen = prompts[given.held_out :][: given.requests]
    figures = served(given.target, given.general, recording, seen)
    made = distill.run(given.target, data=[recording], budget=given.budget, out=run, until="export")
    report = distill.evaluate(
        given.target, [run, given.general], prompts=held_out, max_tokens=MAX_TOKENS
    )
    ours, general = report["drafts"]
    lead = report["leads"].get(general["name"])  # None unless ours is the faster.
    figures |= {
        "method": made["run"]["method"],
        "recorded tokens": made["run"]["stages"]["generate"]["recorded_tokens"],
        "agreement": {"trained on it": ours["agreement"], "general": general["agreement"]},
        "over the general draft": {"ratio": ours["speedup"] / general["speedup"], "ci95": lead},
    }
    met = {
        "recording costs under 3%": figures["recording"]["ratio"] > 1 - MOST_COST,
        "beats the general draft": bool(lead) and lead[0] > 1,
    }
    conclude(figures, met)


if __name__ == "__main__":
    main()
