"""Several clients at once: `distill serve` against llama-server at its best, with as many slots.

Each client asks again as soon as it has its answer. The time includes reading the prompts.

Usage: python -m benchmarks.clients PROMPTS GGUF LLAMA_SERVER CLIENTS LEAST_RATIO [--help]
"""

import argparse
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import SIBLING, conclude
from benchmarks.race import CONTEXT, OURS, PLAIN, peer_settings
from benchmarks.servers import Reply, ask, peer_flags, serving
from distill.data.prompts import read_prompts
from distill.export.cached import as_gguf
from distill.llamacpp import Model
from distill.templates.template import Messages
from distill.util.progress import note

PEER = "peer"
HEAT_TOKENS = 48
LONG_PROMPT = 2000  # tokens
LONG_ANSWER = 128
PAUSE = 1.0  # seconds


def load(url: str, prompts: list[Messages], clients: int, tokens: int) -> tuple[list[Reply], float]:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda prompt: ask(url, prompt, 0, tokens), prompts))
    return replies, time.perf_counter() - began


def speed(*loads: tuple[list[Reply], float]) -> float:
    tokens = sum(reply.timings["predicted_n"] for replies, _ in loads for reply in replies)
    return tokens / sum(seconds for _, seconds in loads)


def best_flags(command: list[object], draft: Path, prompts: list[Messages]) -> list[object]:
    """Runs heats with a client for each prompt: of the drafts, and then of the cache's forms."""

    def heat(flags: list[object]) -> float:
        with serving([*command, *flags]) as url:
            load(url, prompts, len(prompts), 1)  # The prompts are read once, and not timed.
            found = speed(load(url, prompts, len(prompts), HEAT_TOKENS))
        note(f"heat: {found:.1f} with {flags}")
        return found

    drafting = max(peer_settings(draft).values(), key=heat)
    caches = [["-fa", mode, cells] for mode in ("on", "off") for cells in ("-kvu", "-no-kvu")]
    return max(([*drafting, *cache] for cache in caches), key=heat)


def wait_of_a_short_request(url: str, long_prompt: str) -> float:
    """Gives the seconds to its first token, behind a long answer and a long prompt."""

    def asked(text: str, tokens: int) -> Reply:
        return ask(url, [{"role": "user", "content": text}], 0, tokens, ignore_eos=True)

    with ThreadPoolExecutor(2) as pool:
        others = []
        for text, tokens in (("Tell a long story.", LONG_ANSWER), (long_prompt, 1)):
            others.append(pool.submit(asked, text, tokens))
            time.sleep(PAUSE)
        first = asked("Name a colour.", 3).first
    for other in others:
        other.result()
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("program", help="the path of llama-server")
    parser.add_argument("clients", type=int)
    parser.add_argument("least", type=float, help="the ratio to the peer that must be reached")
    parser.add_argument("--draft", default=SIBLING)
    parser.add_argument("--rounds", type=int, default=3, help="each has its share of the prompts")
    parser.add_argument("--flags", type=str.split, help="the peer's, if earlier heats found them")
    parser.add_argument("--max-tokens", type=int, default=128)
    given = parser.parse_args()
    prompts = [prompt.messages for prompt in read_prompts(given.prompts)]
    draft, clients = as_gguf(given.draft), given.clients
    context = clients * (CONTEXT + 1024)  # A slot of the peer's may have only its share.
    ours = [sys.executable, "-m", "distill", "serve", "--target", given.target]
    ours += ["--parallel", clients, "--context", context, "--cache-limit", 0]
    peer = [given.program, "-m", given.target, *peer_flags(context, clients)]
    short = sorted(prompts, key=lambda prompt: len(str(prompt)))[::2][:clients]
    flags = given.flags or best_flags(peer, draft, short)
    commands = {OURS: [*ours, "--draft", draft], PLAIN: ours, PEER: [*peer, *flags]}
    tokenizer = Model(given.target, vocab_only=True)
    text = tokenizer.tokenize(" ".join(prompt[-1]["content"] for prompt in prompts))
    loads, waits = defaultdict(list), defaultdict(list)
    with ExitStack() as servers:
        urls = {name: servers.enter_context(serving(words)) for name, words in commands.items()}
        for url in urls.values():
            load(url, [[{"role": "user", "content": "Name some colours."}]] * clients, clients, 8)
        for turn in range(given.rounds):
            own = prompts[turn :: given.rounds]
            long_prompt = tokenizer.text(text[turn * 100 :][:LONG_PROMPT])
            for name in np.roll(list(urls), turn).tolist():
                loads[name].append(load(urls[name], own, clients, given.max_tokens))
                waits[name].append(wait_of_a_short_request(urls[name], long_prompt))
                note(f"{name}: {speed(loads[name][-1]):.1f}, waits {waits[name][-1]:.2f} s")
    speeds = {name: speed(*loads[name]) for name in commands}
    texts = ([r.text for replies, _ in loads[name] for r in replies] for name in (OURS, PLAIN))
    changed = sum(a != b for a, b in zip(*texts, strict=True))
    figures = {"the peer's flags": " ".join(map(str, flags)), "changed by drafting": changed}
    for name in commands:
        figures[name] = {
            "tokens a second": speeds[name],
            "by round": list(map(speed, loads[name])),
            "a short request waits": median(waits[name]),
        }
    conclude(
        figures,
        {
            f"{given.least}x the peer": speeds[OURS] >= given.least * speeds[PEER],
            "0.98x no draft": speeds[OURS] >= 0.98 * speeds[PLAIN],
            "a short request waits no longer": median(waits[OURS]) <= median(waits[PEER]),
            "the same answers": not changed,
        },
    )


if __name__ == "__main__":
    main()
