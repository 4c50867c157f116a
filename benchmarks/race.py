"""Races `distill serve` against stock llama-server at its best, or against its own `lookup`.

The peer's settings first run heats on a few of the prompts; the fastest go on to the race.

Usage: python -m benchmarks.race PROMPTS GGUF LLAMA_SERVER|lookup LEAST_RATIO [--help for the rest]
"""

import argparse
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader

from benchmarks.common import SIBLING, conclude
from benchmarks.servers import Reply, ask, peer_flags, serving
from distill.data.prompts import read_prompts
from distill.engine.drafts import TRANSLATED, kind_of
from distill.eval.figures import interval
from distill.export.cached import as_gguf
from distill.formats.rundir import run_draft
from distill.llamacpp import Model, kernel
from distill.templates.template import Messages
from distill.util.files import cache_home
from distill.util.machine import StealMeter, free_memory
from distill.util.progress import note

TEMPERATURES = (0.0, 0.7)
CONTEXT = 1536
MOST_STEAL = 0.1
HEAT_TOKENS = 32
PLAIN = "no draft"
OURS = "ours"

Asker = Callable[..., Reply]  # `ask`, for one server
Results = dict[tuple[str, float], list[Reply]]  # by contender and temperature


def peer_settings(draft: Path) -> dict[str, list[object]]:
    def drafting(length: int, p_min: float) -> list[object]:
        limits = ["--spec-draft-n-max", length, "--spec-draft-p-min", p_min]
        # llama.cpp advises against drawing from a draft that stops early.
        return [
            "-md",
            draft,
            *limits,
            "--spec-draft-sampling",
            "greedy" if p_min else "probabilistic",
        ]

    def ngrams(match: int, length: int) -> list[object]:
        return ["--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", length]

    kind = "--spec-type"
    both = "ngram-simple,draft-simple"
    return {
        PLAIN: [],
        **{
            f"n-gram {n}+{m}": [kind, "ngram-simple", *ngrams(n, m)]
            for n, m in ((2, 3), (3, 3), (4, 7))
        },
        **{
            f"length {length}, p-min {p_min}": [kind, "draft-simple", *drafting(length, p_min)]
            for length, p_min in ((1, 0), (1, 0.5), (2, 0), (3, 0), (3, 0.6), (7, 0.5), (7, 0.75))
        },
        "n-gram 3+3, length 1": [kind, both, *ngrams(3, 3), *drafting(1, 0)],
        "n-gram 3+3, length 3, p-min 0.6": [kind, both, *ngrams(3, 3), *drafting(3, 0.6)],
    }


def lap(
    askers: dict[str, Asker], prompt: Messages, temperature: float, tokens: int, into: Results
) -> float:
    """Everyone answers, in an order that rotates from lap to lap. Returns the host's steal."""
    turn = len(into[next(iter(askers)), temperature])
    firsts: dict[str, float] = {}  # a redone lap finds the prompt cached
    for _ in range(3):
        meter = StealMeter()
        replies = {}
        for name in np.roll(list(askers), turn).tolist():
            replies[name] = askers[name](prompt, temperature, tokens)
            firsts.setdefault(name, replies[name].first)
        if (steal := meter.share()) <= MOST_STEAL:
            break
    for name, reply in replies.items():
        into[name, temperature].append(replace(reply, first=firsts[name]))
    return steal


def speed(*replies: Reply) -> float:
    return sum(reply.tokens for reply in replies) / sum(reply.seconds for reply in replies)


def ratio(ours: list[Reply], theirs: list[Reply], *, whole: bool) -> dict[str, Any]:
    """Of tokens a second. `whole` counts the wait for the first token too."""
    rows = np.array(
        [
            [
                n
                for reply in pair
                for n in (reply.tokens + whole, reply.seconds + whole * reply.first)
            ]
            for pair in zip(ours, theirs, strict=True)
        ]
    )

    def of(sums: np.ndarray) -> float:
        return float(sums[0] / sums[1] * sums[3] / sums[2])

    return {"ratio": of(rows.sum(0)), "ci95": interval(rows, of)}


def compare(ours: list[Reply], theirs: list[Reply]) -> dict[str, Any]:
    return ratio(ours, theirs, whole=False) | {"whole requests": ratio(ours, theirs, whole=True)}


@dataclass(frozen=True)
class Track:
    target: Path
    draft: Path
    peers_draft: Path  # Of a run's files, it gets the one with the target's vocabulary.
    program: str
    prompts: list[Messages]
    max_tokens: int

    def heats(self, settings: dict[str, list[object]], *quantiles: float) -> list[str]:
        """The settings, fastest first, on the prompts at these quantiles of length.

        Heats are greedy, so that all write the same text. A third drop out after each prompt.
        """
        by_length = sorted(self.prompts, key=lambda messages: len(str(messages)))
        results: Results = defaultdict(list)
        ranked = list(settings)
        running = len(settings)
        with ExitStack() as servers:
            askers = {name: self.peer(servers, flags) for name, flags in settings.items()}
            for quantile in quantiles:
                left = {name: askers[name] for name in ranked[:running]}
                lap(left, by_length[int(quantile * len(by_length))], 0, HEAT_TOKENS, results)
                speeds = {name: round(speed(*results[name, 0]), 2) for name in left}
                note(f"heat: {speeds}")
                ranked[:running] = sorted(left, key=speeds.__getitem__, reverse=True)
                running = max(running * 2 // 3, 2)
        return ranked

    def best_settings(self, finalists: int) -> dict[str, list[object]]:
        """With more than one finalist, plain decoding is among them."""
        settings = peer_settings(self.peers_draft)
        draft, target = (Model(path, vocab_only=True) for path in (self.peers_draft, self.target))
        if kind_of(draft, target) == TRANSLATED:  # The peer refuses such a draft.
            settings = {name: flags for name, flags in settings.items() if "-md" not in flags}
        entrants = {name: [*flags, "-fa", "off"] for name, flags in settings.items()}
        # With AMX, each server has its own copy of the weights.
        room = max(int(free_memory() / (1.3 * self.target.stat().st_size + (1 << 29))), 3)
        while len(entrants) > room:
            ranked = self.heats(dict(list(entrants.items())[:room]), 0.3, 0.45)
            for name in ranked[max(room - (len(entrants) - room), room // 2) :]:
                del entrants[name]
        ranked = self.heats(entrants, 0.3, 0.45, 0.6, 0.75)
        modes = {mode: [*settings[ranked[0]], "-fa", mode] for mode in ("on", "off")}
        mode = self.heats(modes, 0.2, 0.5, 0.8)[0]
        chosen = list(dict.fromkeys([ranked[0], PLAIN, *ranked]))[:finalists]
        return {f"{name}, -fa {mode}": [*settings[name], "-fa", mode] for name in chosen}

    def against(self, best: dict[str, list[object]], also: list[str]) -> dict[str, Any]:
        """Races the peer at each of these settings."""
        variants = {
            OURS: (self.draft, ""),
            "lookup": ("lookup", ""),
            "no-kernel": (self.draft, "off"),
            "no-draft": (None, ""),
        }
        with ExitStack() as servers:
            askers = {name: self.peer(servers, flags) for name, flags in best.items()}
            for name in (OURS, *also):
                askers[name] = self.asker(servers.enter_context(self.ours(*variants[name])))
            results, figures = self.race(askers, self.prompts)
            figures["greedy answers that drafting changed"] = sum(
                askers[OURS](prompt, 0, self.max_tokens, draft_max=0).text != reply.text
                for prompt, reply in zip(self.prompts, results[OURS, 0], strict=True)
            )
        for temperature in TEMPERATURES:
            peer = max(best, key=lambda name: speed(*results[name, temperature]))
            figures[f"at {temperature}"] = {"peer": peer} | {
                f"over {title}": compare(results[OURS, temperature], results[name, temperature])
                for title, name in {"the peer": peer, **{name: name for name in also}}.items()
            }
        return figures

    def against_lookup(self) -> dict[str, Any]:
        """The target's prompt is cached for both, so the draft's reading of it counts in full."""
        with self.ours(self.draft) as drafted, self.ours("lookup") as lookup:
            askers = {OURS: partial(ask, drafted), "lookup": partial(ask, lookup)}
            results, figures = self.race(askers, self.prompts, primed=True)
        return figures | {
            f"at {t}": compare(results[OURS, t], results["lookup", t]) for t in TEMPERATURES
        }

    def race(
        self, askers: dict[str, Asker], prompts: list[Messages], primed: bool = False
    ) -> tuple[Results, dict[str, Any]]:
        results: Results = defaultdict(list)
        for asker in askers.values():
            asker([{"role": "user", "content": "Name some colours."}], 0, 8)
        steal = 0.0
        for turn, prompt in enumerate(prompts):
            for asker in askers.values() if primed else ():
                asker(prompt, 0, 1, draft_max=0)
            for temperature in TEMPERATURES:
                steal = max(steal, lap(askers, prompt, temperature, self.max_tokens, results))
            note(f"{turn + 1}: { ({key: round(speed(*r), 2) for key, r in results.items()}) }")
        return results, {"prompts": len(prompts), "steal": steal} | {
            name: {
                "tokens a second": [speed(*results[name, t]) for t in TEMPERATURES],
                "seconds to the first token": np.mean([r.first for r in results[name, 0]]),
            }
            for name in askers
        }

    def peer(self, servers: ExitStack, flags: list[object]) -> Asker:
        command = [self.program, "-m", self.target, *peer_flags(CONTEXT), *flags]
        return self.asker(servers.enter_context(serving(command)))

    def asker(self, url: str) -> Asker:
        return partial(ask, url)

    def ours(self, draft: Path | str | None, switch: str = "") -> Any:
        command = ["env", f"{kernel.SWITCH}={switch}", sys.executable, "-m", "distill", "serve"]
        command += ["--cache-limit", "0"]  # A prompt is asked more than once.
        command += ["--draft", str(draft)] if draft else []
        return serving([*command, "--target", self.target, "--context", CONTEXT])


def scrambled(draft: Path) -> Path:
    """As costly and as confident as `draft`, with its tokens shuffled."""
    path = Path(shutil.copy(draft, cache_home() / "scrambled.gguf"))
    (table,) = (t.data for t in GGUFReader(path, "r+").tensors if t.name == "token_embd.weight")
    table[:] = table[np.random.default_rng(0).permutation(len(table))]
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("rival", help="the path of llama-server, or lookup")
    parser.add_argument("least", type=float, help="the ratio that must be reached")
    parser.add_argument("--draft", default=SIBLING, help="a model, or a run's folder")
    parser.add_argument("--useless", action="store_true", help="shuffle the draft's tokens")
    parser.add_argument("--limit", type=int, default=26)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--finalists", type=int, default=3, help="of the peer's settings")
    parser.add_argument(
        "--also", action="append", default=[], choices=("lookup", "no-kernel", "no-draft")
    )
    given = parser.parse_args()
    prompts = [prompt.messages for prompt in read_prompts(given.prompts)[: given.limit]]
    draft, peers = (as_gguf(run_draft(given.draft, fastest=ours)) for ours in (True, False))
    if given.useless:
        draft = peers = scrambled(draft)
    track = Track(given.target, draft, peers, given.rival, prompts, given.max_tokens)
    if given.rival == "lookup":
        figures = track.against_lookup()
        met = {}
        found = {t: figures[f"at {t}"]["whole requests"] for t in TEMPERATURES}
    else:
        figures = track.against(track.best_settings(given.finalists), given.also)
        found = {t: figures[f"at {t}"]["over the peer"] for t in TEMPERATURES}
        met = {"the same answers": not figures["greedy answers that drafting changed"]}
    met |= {f"{given.least}x at {t}": row["ratio"] >= given.least for t, row in found.items()}
    conclude(figures, met)


if __name__ == "__main__":
    main()
