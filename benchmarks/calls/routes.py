"""Each of the server's routes, beside llama-server's. Neither has a draft: the race times those."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx

from benchmarks.calls.cases import OURS, Bench, Caller, Case, Cost, text
from benchmarks.calls.commands import DISTILL
from benchmarks.servers import peer_flags, started
from benchmarks.watch import peak_memory
from distill.export.cached import as_gguf

CONTEXT = 8192
SLOTS = 10

Json = dict[str, Any]
Requests = Callable[[int], list[tuple[str, Json | None]]]  # Each has a route, and a body to post.

_COMPLETE, _CHAT = "/v1/completions", "/v1/chat/completions"
_FREE = {"ignore_eos": False}  # The peer refuses to ignore it under a grammar.


def _settings(tokens: int) -> Json:
    """Every answer has this length, and every prompt is read anew."""
    return {"max_tokens": tokens, "ignore_eos": True, "cache_prompt": False, "seed": 0}


def _asking(tokens: int, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text(12)}]} | _settings(tokens) | fields


def schema(properties: int) -> Json:
    fields = {f"field_{n}": {"type": ("string", "integer")[n % 2]} for n in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def turns(count: int) -> list[Json]:
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text(3, 3 * n)} for n in range(count + 1)]


def _tools(count: int) -> list[Json]:
    tools = ({"name": f"tool_{n}", "parameters": schema(2)} for n in range(count))
    return [{"type": "function", "function": tool | {"description": text(4)}} for tool in tools]


def _choice_of(count: int) -> str:
    return "root ::= item{30}\nitem ::= " + " | ".join(f'"item{n} "' for n in range(count))


def _infill(words: int) -> Json:
    around = {"input_prefix": text(words), "input_suffix": text(words // 4, words)}
    return around | _settings(8) | {"n_predict": 8}


LOADS: dict[str, Requests] = {
    "/health, by requests": lambda n: [("/health", None)] * 50 * n,
    "/v1/models, by requests": lambda n: [("/v1/models", None)] * 50 * n,
    "/metrics, by requests": lambda n: [("/metrics", None)] * 50 * n,
    "/tokenize, by text": lambda n: [("/tokenize", {"content": text(5000 * n)})],
    "/tokenize with pieces, by text": lambda n: [
        ("/tokenize", {"content": text(5000 * n), "with_pieces": True})
    ],
    "/detokenize, by tokens": lambda n: [("/detokenize", {"tokens": [*range(100, 200)] * 100 * n})],
    "/infill, by context": lambda n: [("/infill", _infill(60 * n))],
    "completion, by prompt": lambda n: [(_COMPLETE, {"prompt": text(100 * n)} | _settings(1))],
    "completion, by answer": lambda n: [(_COMPLETE, {"prompt": text(12)} | _settings(25 * n))],
    "completion, by choices": lambda n: [(_COMPLETE, {"prompt": text(12), "n": n} | _settings(25))],
    "chat stream, by answer": lambda n: [(_CHAT, _asking(25 * n, stream=True))],
    "chat with logprobs, by answer": lambda n: [
        (_CHAT, _asking(25 * n, logprobs=True, top_logprobs=20))
    ],
    "chat with penalties, by answer": lambda n: [
        (_CHAT, _asking(25 * n, presence_penalty=0.5, top_k=0, top_p=0.9))
    ],
    "chat, by turns": lambda n: [(_CHAT, _asking(1, messages=turns(10 * n)))],
    "chat, by tools": lambda n: [(_CHAT, _asking(8, tools=_tools(2 * n), **_FREE))],
    "chat, by a schema's properties": lambda n: [
        (_CHAT, _asking(25, json_schema=schema(20 * n), **_FREE))
    ],
    "chat, by a grammar's choices": lambda n: [
        (_CHAT, _asking(25, grammar=_choice_of(100 * n), **_FREE))
    ],
    "chat, by clients": lambda n: [(_CHAT, _asking(25))] * n,
    "/v1/responses, by answer": lambda n: [
        (
            "/v1/responses",
            {"input": text(12), "stream": True, "max_output_tokens": 25 * n, "ignore_eos": True},
        )
    ],
}


@contextmanager
def _client(command: Callable[[], Sequence[object]], load: Requests) -> Iterator[Caller]:
    with (
        started(command()) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
        ThreadPoolExecutor(SLOTS) as pool,
    ):

        def send(route: str, body: Json | None) -> None:
            reply = client.request("POST" if body else "GET", route, json=body)
            if reply.is_error:
                raise RuntimeError(f"{route} gave {reply.status_code}: {reply.text}")

        def call(scale: int) -> Cost:
            routes, bodies = zip(*load(scale), strict=True)
            began = time.perf_counter()
            list((pool.map if bodies[0] else map)(send, routes, bodies))
            return Cost(time.perf_counter() - began, peak_memory(server.pid))

        call(1)
        yield call


def cases(bench: Bench) -> Iterator[Case]:
    def ours() -> list[object]:
        sizes = ["--context", CONTEXT, "--parallel", SLOTS]
        return [*DISTILL, "serve", "--target", as_gguf(bench.chat), *sizes]

    def peer(attention: str) -> list[object]:
        flags = [*peer_flags(CONTEXT, SLOTS), "--kv-unified", "--metrics", "-fa", attention]
        return [bench.llama_server, "-m", as_gguf(bench.chat), *flags]

    commands = {OURS: ours} | {f"-fa {mode}": partial(peer, mode) for mode in ("on", "off")}
    for name, load in LOADS.items():
        yield Case(name, {who: partial(_client, own, load) for who, own in commands.items()})
