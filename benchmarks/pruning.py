"""Holds depth cuts to the simple ones, on text that neither has seen.

With --llama-server, a GGUF is cut into a GGUF, which is held to dropping every n-th layer and must
answer in that server. Finished rows wait in the folder, which serves one teacher.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from functools import cached_property, partial
from math import exp, log
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from benchmarks import simple_cuts, unseen
from benchmarks.common import conclude
from benchmarks.servers import ask, peer_flags, serving
from distill.data.prompts import Prompt, read_prompts
from distill.export.cached import as_gguf
from distill.llamacpp import Model
from distill.llamacpp.layers.bypass import Bypass
from distill.models.locating import locate
from distill.pruning.dropping import show_layers
from distill.templates.template import Template
from distill.util.files import read_json, remove, write_json
from distill.util.machine import cores

DEFAULT = "12k"  # tokens
ANSWERED = 26  # prompts
TUNING = Path(__file__).with_name("tuning.jsonl")  # model-written
CHAT = 9000  # tokens for the ridge fit
REPAIRED = 0.92
MOST_SECONDS = {30: 120}  # by the teacher's depth; this is SmolLM2-135M's

Row = dict[str, Any]
Made = tuple[unseen.Logits, Row]


class Bench:
    def __init__(self, prompts: Path, folder: Path, teacher: str, layers: int) -> None:
        self.teacher = teacher
        self.layers = layers
        self.model = Model(as_gguf(teacher))
        self.count = self.model.file.depth - layers
        self._prompts = read_prompts(prompts)
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def texts(self) -> dict[str, list[unseen.Passage]]:
        answers = unseen.answers(self._short(self._prompts)[:ANSWERED], self.model)
        return unseen.ordinary(self._prompts, self.model) | {"answers": answers}

    def path(self, name: str, suffix: str) -> Path:
        stem = name if name == "teacher" else f"{self.layers}-{name}"
        return self._folder / f"{stem}{suffix}"

    def row(self, name: str, make: Callable[[Path], Made], suffix: str = "") -> Row:
        if not (stored := self.path(name, ".json")).exists():
            remove(out := self.path(name, suffix))
            logits, row = make(out)
            sums = {kind: unseen.sums(logits, own).sum(0) for kind, own in self.texts.items()}
            sums["text"] = np.sum([own for kind, own in sums.items() if kind != "answers"], 0)
            row["tokens"] = {kind: int(sums[kind][0]) for kind in ("text", "answers")}
            row["perplexity"] = {kind: exp(loss / n) for kind, (n, loss, _) in sums.items()}
            row["top-1 on answers"] = sums["answers"][2] / sums["answers"][0]
            write_json(stored, row)
        return dict(read_json(stored))

    def whole(self, _: Path) -> Made:
        return unseen.logits_of(self.teacher), {}

    def ours(self, flags: list[str], out: Path) -> Made:
        words = ["prune", "--teacher", self.teacher, "--layers", self.layers, "--out", out, *flags]
        words.append("--no-compare")
        command = [sys.executable, "-m", "distill", *map(str, words), "--json"]
        began = time.monotonic()
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        row = {"seconds": time.monotonic() - began}
        row |= {key: report[key] for key in ("repair", "plain_dropped", "trained_tokens")}
        return unseen.logits_of(out), row | {"without": show_layers(frozenset(report["dropped"]))}

    def bypassing(self, dropped: Collection[int], _: Path | None = None) -> Made:
        """The layers that stay keep their kinds, even where no file could say so."""

        def logits(tokens: list[int], outputs: int) -> np.ndarray:
            return self._bypass.logits(tokens, dropped)[-outputs:]

        return logits, {"without": show_layers(frozenset(dropped))}

    def spaced(self, _: Path) -> Made:
        """Drops every n-th layer of the whole model, from the best start."""
        return self.bypassing(self._best(self.model.file.depth // self.count))

    def simple(self, out: Path, *, ridge: bool) -> Made:
        gap = self._best_gap
        made = simple_cuts.drop(locate(self.teacher), gap, out, self._chat() if ridge else None)
        return unseen.logits_of(made), {"without": show_layers(frozenset(gap))}

    @cached_property
    def _bypass(self) -> Bypass:
        return Bypass(self.model, cores())

    @cached_property
    def _best_gap(self) -> range:
        return self._best(1)

    def _best(self, stride: int) -> range:
        """The simple cuts may choose on the very text that they are scored on."""
        openings = [own[1 % len(own)].tokens[:128] for own in self.texts.values()][:3]
        passages = [unseen.Passage(tokens, len(tokens) - 1) for tokens in openings]
        starts = range(1, self.model.file.depth - stride * (self.count - 1))
        drops = [range(start, start + stride * self.count, stride) for start in starts]
        return min(drops, key=lambda d: unseen.sums(self.bypassing(d)[0], passages)[:, 1].sum())

    def _chat(self) -> list[list[int]]:
        prompts = self._short(read_prompts(TUNING))
        return [p.tokens for p in unseen.answers(prompts, self.model, CHAT // len(prompts))]

    def _short(self, prompts: list[Prompt]) -> list[Prompt]:
        template = Template(self.model)
        room = unseen.WINDOW - unseen.ANSWER
        return [prompt for prompt in prompts if len(prompt.tokens(template)) < room]


def cut_folder(bench: Bench, tokens: list[str], budget: str | None) -> None:
    makers: dict[str, Callable[[Path], Made]] = {
        "teacher": bench.whole,
        "drop": partial(bench.simple, ridge=False),
        "ridge": partial(bench.simple, ridge=True),
        **{count: partial(bench.ours, ["--tokens", count]) for count in (*tokens, DEFAULT)},
        **({budget: partial(bench.ours, ["--budget", budget])} if budget else {}),
    }
    rows = {name: bench.row(name, make) for name, make in makers.items()}
    if show_layers(frozenset(own := rows[DEFAULT]["plain_dropped"])) != rows["drop"]["without"]:
        rows["our drop"] = bench.row("our-drop", partial(bench.bypassing, own))
    targets = {}
    for kind in ("text", "answers"):
        loss = {name: log(row["perplexity"][kind]) for name, row in rows.items()}
        plain = min(loss[name] for name in loss if name.endswith("drop"))
        for name, row in rows.items():
            row[f"gap closed on {kind}"] = (plain - loss[name]) / (plain - loss["teacher"])
        targets |= {f"{kind}: {n} is no worse than a plain drop": loss[n] <= plain for n in tokens}
        targets[f"{kind}: the default beats the simple cuts"] = loss[DEFAULT] < min(
            loss["ridge"], plain
        )
        if budget:
            closed = rows[budget][f"gap closed on {kind}"]
            targets[f"{kind}: {budget} closes half of the gap"] = closed >= 0.5
    if most := MOST_SECONDS.get(bench.model.file.depth):
        targets[f"the default takes under {most} seconds"] = rows[DEFAULT]["seconds"] < most
    conclude(rows, targets)


def cut_gguf(bench: Bench, llama_server: str) -> NoReturn:
    rows = {
        "every n-th": bench.row("spaced", bench.spaced),
        "ours": bench.row("ours", partial(bench.ours, []), ".gguf"),
    }
    rows["unrepaired"] = bench.row("plain", partial(bench.bypassing, rows["ours"]["plain_dropped"]))
    cut = bench.path("ours", ".gguf")
    with serving([llama_server, "-m", cut, *peer_flags(unseen.WINDOW)]) as url:
        reply = ask(url, [{"role": "user", "content": "Name three rivers of Europe."}], 0, 48)
    ours, simple = (rows[name]["perplexity"] for name in ("ours", "every n-th"))
    targets = {f"{kind}: it beats every n-th": ours[kind] < simple[kind] for kind in ours}
    plain = rows["unrepaired"]["perplexity"]["text"]
    targets[f"the repair leaves {REPAIRED} of the perplexity"] = ours["text"] <= REPAIRED * plain
    conclude(rows | {"answer": reply.text}, targets | {"llama-server runs it": bool(reply.text)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"prompts": Path, "folder": Path, "teacher": str, "layers": int}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--tokens", nargs="*", default=["1k", "4k"], help="beside the default")
    parser.add_argument("--budget")
    parser.add_argument("--llama-server")
    args = parser.parse_args()
    bench = Bench(args.prompts, args.folder, args.teacher, args.layers)
    if args.llama_server:
        cut_gguf(bench, args.llama_server)
    cut_folder(bench, args.tokens, args.budget)


if __name__ == "__main__":
    main()
