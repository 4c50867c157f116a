"""Measures what a step costs the host, on the RPC device and with a vocabulary of 150,000.

Usage: python -m benchmarks.steps LLAMA_SERVER TARGET DRAFT...
$GGML_BACKEND_PATH names .venv/rpc/loopback.so.
Each draft is a GGUF: a plain one, an EAGLE-3 head or a DSpark.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.common import conclude
from benchmarks.padding import widen
from benchmarks.race import TEMPERATURES
from benchmarks.servers import ask, peer_flags, serving
from distill.commands.opening import EngineConfig, open_engine
from distill.data.prompts import built_in_prompts
from distill.formats.gguf_file import GGUFFile
from distill.llamacpp import place
from distill.server.answering import Answering, Defaults
from distill.server.requests import Chat
from distill.templates.template import Messages, Template

VOCABULARY = 150_000
CONTEXT = 1024
GUESSES = 3
MOST_SECONDS = 0.25e-3
LEAST_REUSE = 0.95

_KINDS = {"eagle3": "draft-eagle3", "dflash": "draft-dspark"}
_COPY = re.compile(r"\[[sg]et_tensor\w*\] .* size: ([\d.]+) (\w)(?:i?B)?(?:, n_copies: (\d+))?")
_UNITS = {"B": 1, "K": 1 << 10, "M": 1 << 20}
# llama.cpp works or waits in these. The time in its other calls counts as ours.
_THEIRS = (
    *("llama_process", "llama_synchronize", "llama_get_logits", "llama_sampler_apply"),
    *("llama_get_sampled_logits_count_ith", "llama_memory_seq_rm", "llama_get_embeddings_nextn"),
    *("llama_get_sampled_logits_ith", "llama_get_sampled_candidates_ith"),
    "llama_get_embeddings_layer_inp",
)


def bytes_a_step(command: list[object], prompts: list[Messages], tokens: int) -> list[int]:
    """Adds up the copies in the device's log, at each temperature. Each prompt is cached first."""
    with (
        tempfile.NamedTemporaryFile("r") as log,
        serving(["env", "GGML_RPC_DEBUG=2", f"RPC_LOG={log.name}", *command]) as url,
    ):
        copied, steps = np.zeros((2, len(TEMPERATURES)))
        for prompt in prompts:
            for number, temperature in enumerate(TEMPERATURES):
                ask(url, prompt, temperature, 2)
                log.read()
                timings = ask(url, prompt, temperature, tokens, seed=-1).timings
                found = _COPY.findall(log.read())
                copied[number] += sum(float(n) * _UNITS[u] * int(c or 1) for n, u, c in found)
                steps[number] += timings["predicted_n"] - timings["draft_n_accepted"]
    assert copied.all(), "the device logged nothing"
    return (copied / steps).astype(int).tolist()


def copies(given: argparse.Namespace, target: Path, draft: Path, prompts: list[Messages]) -> Any:
    kind = _KINDS.get(GGUFFile(draft).architecture, "draft-simple")
    ours = [sys.executable, "-m", "distill", "serve", "--target", target, "--draft", draft]
    ours += ["--context", CONTEXT, "--draft-max", GUESSES, "--parallel", 1]
    peer = [given.llama_server, "-m", target, "-md", draft, *peer_flags(CONTEXT), "-ngl", 99]
    peer += ["--spec-type", kind, "--spec-draft-n-max", GUESSES, "--spec-draft-p-min", 0]
    peer += ["--device", "RPC0,RPC1", "--device-draft", "RPC0"]  # Only these load the back end.
    servers = {"ours": ours, "peer": peer, "peer, sampling there": [*peer, "--backend-sampling"]}
    return {name: bytes_a_step(how, prompts, given.max_tokens) for name, how in servers.items()}


@cache
def timed_calls() -> list[float]:
    """Gives one number, which from now on grows by the seconds that llama.cpp takes."""
    spent = [0.0]

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def timing(*arguments: Any) -> Any:
            began = perf_counter()
            result = call(*arguments)
            spent[0] += perf_counter() - began
            return result

        return timing

    for name in _THEIRS:
        setattr(llama_cpp, name, timed(getattr(llama_cpp, name)))
    return spent


def host_work(target: Path, draft: Path, prompts: list[Messages], tokens: int) -> dict[str, Any]:
    """Runs the server's requests, with a fixed length and with its own choice of width."""
    engine = open_engine(target, draft, place("auto", 1, -1, -1), None, EngineConfig(CONTEXT))
    answering = Answering(Template(engine.context.model), "", CONTEXT, Defaults())
    figures, theirs = {}, timed_calls()
    for length, temperature in [(n, t) for n in (GUESSES, "auto") for t in TEMPERATURES]:
        seconds, reused, guesses = [], 0, 0
        for prompt in prompts:
            asked = {"temperature": temperature, "max_tokens": tokens, "draft_max": length}
            job = answering.chat(Chat.model_validate({"messages": prompt, **asked}))
            sequence = engine.submit(next(job.requests))
            while not sequence.answer:
                list(engine.step())
            reused -= llama_cpp.llama_perf_context(engine.context.handle).n_reused
            while not sequence.is_over:
                began = perf_counter() - theirs[0]
                list(engine.step())
                seconds.append(perf_counter() - theirs[0] - began)
            reused += llama_cpp.llama_perf_context(engine.context.handle).n_reused
            guesses += sequence.counts.drafted
        figures[f"length {length}, at {temperature}"] = {
            "own ms": round(1e3 * float(np.mean(seconds)), 3),
            "reused": round(reused / len(seconds), 3),
            "guesses": round(guesses / len(seconds), 2),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("target", type=Path)
    parser.add_argument("drafts", type=Path, nargs="+")
    parser.add_argument("--limit", type=int, default=3, help="prompts")
    parser.add_argument("--max-tokens", type=int, default=192)
    given = parser.parse_args()
    prompts = [prompt.messages for prompt in built_in_prompts()[: given.limit]]
    figures, targets = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        target, draft = Path(scratch, "target.gguf"), Path(scratch, "draft.gguf")
        widen(given.target, target, VOCABULARY)
        for source in given.drafts:
            widen(source, draft, VOCABULARY)
            copied = copies(given, target, draft, prompts[:1])
            work = host_work(target, draft, prompts, given.max_tokens)
            figures[str(source)] = {"bytes": copied, **work}
            ours, *peers = copied.values()
            targets |= {
                f"{source}: bytes": bool((np.array(ours) <= peers).all()),
                f"{source}: time": all(w["own ms"] <= 1e3 * MOST_SECONDS for w in work.values()),
                f"{source}: graphs": all(w["reused"] >= LEAST_REUSE for w in work.values()),
            }
    conclude(figures, targets)


if __name__ == "__main__":
    main()
