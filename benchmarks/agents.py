"""Times a coding agent's work in `distill serve`, and in llama-server at its best.

Usage: python -m benchmarks.agents GGUF LLAMA_SERVER
The files are from Python's own library. In each task, the peer's fastest setting counts.
"""

import argparse
import inspect
import sys
import time
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from benchmarks.common import SIBLING, conclude
from benchmarks.race import compare, speed
from benchmarks.servers import Reply, ask, peer_flags, serving
from distill.export.cached import as_gguf
from distill.templates.template import Messages
from distill.util.progress import note

CONTEXT = 6144
REWRITING, SESSION = 2, 1.7  # times the peer's speed
# Each has a module, the line from which 100 are taken, and a name to change in them.
FILES = (("colorsys", 66, "maxc"), ("queue", 227, "maxsize"), ("fnmatch", 10, "result"))

_SYSTEM = (
    "You are a coding agent in a Python repository. The user shows you the output of commands. "
    "When you change a function, write the whole function again in a code block. Be brief."
)


def source(module: str, start: int, count: int = 100) -> str:
    return "".join(inspect.getsourcelines(import_module(module))[0][start : start + count])


def rewriting(module: str, start: int, name: str) -> tuple[Messages, str]:
    text = source(module, start)
    task = f"Rename `{name}` to `{name}_value`. Reply with the whole file, and change nothing else."
    return [{"role": "user", "content": f"```python\n{text}```\n\n{task}"}], text


def session_turns() -> list[str]:
    def shown(module: str, start: int, count: int) -> str:
        return (
            f"$ sed -n {start + 1},{start + count}p {module}.py\n{source(module, start, count)}\n"
        )

    return [
        shown("glob", 58, 75) + "Which of these functions list a directory?",
        "Write `_glob1` again, with `include_hidden` renamed to `hidden`.",
        shown("shlex", 303, 48) + "Write `quote` again, so that it also takes a `pathlib.Path`.",
        shown("heapq", 130, 100) + "Write `heapreplace` again, with `returnitem` renamed to `top`.",
        shown("bisect", 0, 55) + "Write `insort_right` again, without its `key` argument.",
    ]


def session(url: str) -> dict[str, float]:
    messages: Messages = [{"role": "system", "content": _SYSTEM}]
    began, written = time.perf_counter(), 0
    for turn in session_turns():
        messages.append({"role": "user", "content": turn})
        reply = ask(url, messages, 0, 200)
        messages.append({"role": "assistant", "content": reply.text})
        written += reply.tokens + 1
    tokens = sum(reply.timings[name] for name in ("cache_n", "prompt_n", "predicted_n"))
    return {"seconds": time.perf_counter() - began, "written": written, "tokens": tokens}


def peer_settings() -> dict[str, list[object]]:
    """Shorter and longer n-grams, and a draft model beside them, are slower at these tasks."""

    def ngrams(match: int, length: int) -> list[object]:
        sizes = ["--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", length]
        return ["--spec-type", "ngram-simple", *sizes]

    settings = {f"n-gram {n}+{m}": ngrams(n, m) for n, m in ((4, 15), (8, 31))}
    return settings | {"ngram-mod": ["--spec-type", "ngram-mod"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("llama_server")
    given = parser.parse_args()
    draft = as_gguf(SIBLING)
    peer = [given.llama_server, "-m", given.target, *peer_flags(CONTEXT)]
    ours = [
        sys.executable,
        "-m",
        "distill",
        "serve",
        "--target",
        given.target,
        "--context",
        CONTEXT,
    ]
    peers = {name: [*peer, *flags] for name, flags in peer_settings().items()}
    commands = peers | {"lookup": [*ours, "--draft", "lookup"]}
    commands |= {"predicted": [*ours, "--draft", "lookup"], "draft": [*ours, "--draft", draft]}
    replies: dict[str, list[Reply]] = {name: [] for name in commands if name != "draft"}
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serving(own)) for name, own in commands.items()}
        for file in FILES:
            messages, text = rewriting(*file)
            for name, own in replies.items():
                fields = {"prediction": {"content": text}} if name == "predicted" else {}
                own.append(ask(urls[name], messages, 0, 1200, seed=-1, **fields))
                note(f"{file[0]}, {name}: {own[-1].tokens} tokens at {speed(own[-1]):.1f}")
        sessions = {name: session(urls[name]) for name in (*peers, "lookup", "draft")}
    speeds = {name: speed(*own) for name, own in replies.items()}
    best = replies[max(peers, key=speeds.__getitem__)]
    gain = min(sessions[name]["seconds"] for name in peers) / sessions["lookup"]["seconds"]
    figures: dict[str, Any] = {"tokens a second": speeds, "sessions": sessions, "a session": gain}
    figures |= {name: compare(replies[name], best) for name in ("lookup", "predicted")}
    targets = {f"rewriting is {REWRITING}x": figures["predicted"]["ratio"] >= REWRITING}
    conclude(figures, targets | {f"a session is {SESSION}x": gain >= SESSION})


if __name__ == "__main__":
    main()
