"""How far a quantised model strays from its weights in float32, on our kernel and on llama.cpp's.

The reference is llama.cpp on a dequantised copy, with a float32 cache. The text is the prompts'.

Usage: python -m benchmarks.fidelity PROMPTS GGUF...
"""

import sys
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from scipy.special import log_softmax

import distill
from benchmarks.common import conclude
from distill.data.prompts import read_prompts
from distill.eval.figures import interval
from distill.formats.quant import QUANTS
from distill.llamacpp import Model
from distill.llamacpp.bindings.quantiser import quantise
from distill.util.files import cache_home, scratch_folder
from distill.util.machine import cores

TEXTS = 16
LENGTH = 128


def log_probabilities(kind: type, path: Path, texts: list[list[int]], **options: Any) -> np.ndarray:
    llama = kind(str(path), logits_all=True, verbose=False, n_threads_batch=cores(), **options)
    rows = []
    for text in texts:
        llama.reset()
        llama.eval(text)
        rows.append(log_softmax(llama.scores[: len(text)], -1))
    llama.close()
    return np.array(rows)


def kl_figures(path: Path, text: str) -> dict[str, Any]:
    tokens = Model(path, vocab_only=True).tokenize(text)
    starts = np.linspace(0, len(tokens) - LENGTH, TEXTS).astype(int)
    texts = [tokens[start : start + LENGTH] for start in starts]
    with scratch_folder(cache_home()) as scratch:
        quantise(path, copy := Path(scratch, "float32.gguf"), QUANTS["F32"])
        exact = log_probabilities(llama_cpp.Llama, copy, texts, type_k=0, type_v=0)

    def by_text(kind: type, flash_attn: bool) -> np.ndarray:
        found = log_probabilities(kind, path, texts, flash_attn=flash_attn)
        return (np.exp(exact) * (exact - found)).sum(-1).mean(-1)

    ours = by_text(distill.Llama, True)
    off = by_text(llama_cpp.Llama, False)
    on = by_text(llama_cpp.Llama, True)
    pairs = np.column_stack([ours, min(off, on, key=np.mean)])
    return {
        "KL": {
            "ours": ours.mean().item(),
            "-fa off": off.mean().item(),
            "-fa on": on.mean().item(),
        },
        "ratio": float(pairs[:, 0].sum() / pairs[:, 1].sum()),
        "ci95": interval(pairs, lambda sums: float(sums[0] / sums[1])),
    }


def main(prompts: Path, *models: Path) -> None:
    text = "\n\n".join(prompt.messages[-1]["content"] for prompt in read_prompts(prompts))
    figures = {path.name: kl_figures(path, text) for path in models}
    # Types with blocks of 32 round their inputs as llama.cpp does, so they can only tie with it.
    conclude(figures, {f"{name}: no worse": row["ci95"][0] <= 1 for name, row in figures.items()})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
