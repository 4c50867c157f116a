"""Holds our choice of experts to the baselines, and a cut of 70% to one by layers alone.

Usage: python -m benchmarks.experts PROMPTS FOLDER GGUF LLAMA_SERVER
Every cut is scored on text that none has seen, and must answer in that server.
"""

import argparse
from math import exp, log
from pathlib import Path

import numpy as np

import distill
from benchmarks import unseen
from benchmarks.common import conclude
from benchmarks.servers import ask, peer_flags, serving
from distill.data.prompts import read_prompts
from distill.llamacpp import Model
from distill.llamacpp.layers.cutting import write_without
from distill.llamacpp.layers.experts import expert_count
from distill.pruning.choosing import experts

SIZE = 0.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("prompts", "folder", "teacher", "llama_server"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    model = Model(given.teacher, vocab_only=True)
    file = model.file
    kinds = unseen.ordinary(read_prompts(given.prompts), model)
    passages = [passage for own in kinds.values() for passage in own[::2]]
    given.folder.mkdir(exist_ok=True)

    def perplexity(path: Path) -> float:
        tokens, loss, _ = unseen.sums(unseen.logits_of(path), passages).sum(0)
        return exp(loss / tokens)

    def answers(path: Path) -> bool:
        with serving([given.llama_server, "-m", path, *peer_flags(unseen.WINDOW)]) as url:
            return bool(ask(url, [{"role": "user", "content": "Name three rivers."}], 0, 16).text)

    sized, by_layers = given.folder / "size.gguf", given.folder / "layers"
    report = distill.prune_model(given.teacher, sized, size=f"{SIZE:.0%}")
    distill.prune_model(given.teacher, by_layers, layers=round(SIZE * file.depth), compare=False)
    rows = {"the teacher": perplexity(given.teacher), "by layers": perplexity(by_layers)}
    rows["by size"] = perplexity(sized)
    closed = log(rows["by layers"] / rows["by size"]) / log(rows["by layers"] / rows["the teacher"])
    targets = {"half of the gap is closed": closed >= 0.5, "by size, it answers": answers(sized)}
    ours = report["experts"]["ranking"]
    scores = experts.Usage(*map(np.array, report["experts"]["usage"].values())).scores(0)
    for count in (expert_count(file) * 3 // 4, expert_count(file) // 2):
        for name, own in scores.items():
            kept = experts.best_experts(file, own, count)
            write_without(file, model.windowed, (), path := given.folder / "experts.gguf", kept)
            rows[f"{count} by {name}"] = perplexity(path)
            if name == ours:
                targets[f"with {count}, it answers"] = answers(path)
        rivals = (rows[f"{count} by {name}"] for name in ("frequency", "random"))
        targets[f"with {count}, ours beats both baselines"] = rows[f"{count} by {ours}"] < min(
            rivals
        )
    tokens = sum(passage.scored for passage in passages)
    conclude({"tokens": tokens, "perplexity": rows, "ours": ours, "gap closed": closed}, targets)


if __name__ == "__main__":
    main()
