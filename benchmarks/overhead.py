"""The share of decoding time that is spent outside llama.cpp, in a short and a long context.

It streams from `distill.Llama`, so the stock class's handling of text is counted too.

Usage: python -m benchmarks.overhead PROMPTS [TARGET] [DRAFT]
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp

import distill
from benchmarks.common import SIBLING, TEACHER, conclude
from distill.data.prompts import read_prompts
from distill.methods.files import as_gguf
from distill.util.machine import StealMeter

CONTEXTS, TOKENS = (400, 4000), 96
CALLS = ("decode", "get_logits", "synchronize", "sampler_apply", "memory_seq_rm", "memory_seq_cp")
MODES = {"auto, greedy": (None, 0), "auto, 0.7": (None, 0.7), "length 3, 0.7": (3, 0.7)}


class Stopwatch:
    """Adds up the time inside llama.cpp's calls."""

    def __init__(self) -> None:
        self.seconds = 0.0
        for name in CALLS:
            setattr(llama_cpp, f"llama_{name}", self._timed(getattr(llama_cpp, f"llama_{name}")))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - began
            return result

        return timed


def main(prompts: Path, target: str = TEACHER, draft: str = SIBLING) -> None:
    llama = distill.Llama(as_gguf(target), draft_model=draft, n_ctx=4352, verbose=False)
    text = "\n\n".join(prompt.messages[-1]["content"] for prompt in read_prompts(prompts))
    tokens, inside, meter = llama.tokenize(text.encode()), Stopwatch(), StealMeter()
    figures: dict[str, dict[int, dict[str, float]]] = {mode: {} for mode in MODES}
    for context in CONTEXTS:
        for mode, (llama.draft_max, temperature) in MODES.items():
            stream = llama.create_completion(
                tokens[:context], max_tokens=TOKENS, temperature=temperature, stream=True
            )
            next(stream)
            inside.seconds, began = 0.0, time.perf_counter()
            list(stream)
            seconds, steps = time.perf_counter() - began, llama.speculation.steps
            outside = seconds - inside.seconds
            figures[mode][context] = {
                "steps": steps,
                "share outside": outside / seconds,
                "ms a step outside": 1000 * outside / steps,
            }
    shares = [at["share outside"] for mode in figures.values() for at in mode.values()]
    short, long = (sum(mode[c]["ms a step outside"] for mode in figures.values()) for c in CONTEXTS)
    conclude(
        figures | {"steal": meter.share()},
        {"under 3% outside": max(shares) < 0.03, "flat, within a quarter": long < 1.25 * short},
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
