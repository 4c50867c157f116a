"""Starts servers on loopback, and times their answers from one HTTP client."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from distill.templates.template import Messages
from distill.util.machine import cores

_open = build_opener(ProxyHandler({})).open
_SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}  # both servers' defaults


@dataclass(frozen=True)
class Reply:
    text: str
    first: float  # seconds until the first token
    seconds: float  # after it
    timings: dict[str, Any]

    @property
    def tokens(self) -> int:
        """After the first. An answer without text shows no first token, so it counts none."""
        return self.timings["predicted_n"] - 1 if self.text else 0


def peer_flags(context: int, slots: int = 1) -> list[object]:
    return ["-t", cores(), "-c", context, "-np", slots, "--cache-ram", 0]


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def serving(command: Sequence[object]) -> Iterator[str]:
    with started(command) as server:
        yield server.url


@contextmanager
def started(command: Sequence[object]) -> Iterator[Server]:
    """Yields once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = [*command, "--host", "127.0.0.1", "--port", port]
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, words)), stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), _open(f"{url}/health"):
                    break
                time.sleep(0.02)
            else:
                log.seek(0)
                raise RuntimeError(f"{command} did not start:\n{log.read()[-2000:]}")
            yield Server(url, server.pid)
        finally:
            server.terminate()


def ask(url: str, messages: Messages, temperature: float, max_tokens: int, **fields: Any) -> Reply:
    body = {"messages": messages, "temperature": temperature, "max_tokens": max_tokens, "seed": 0}
    data = json.dumps(body | _SAMPLING | fields | {"stream": True}).encode()
    request = Request(f"{url}/v1/chat/completions", data, {"Content-Type": "application/json"})
    text = ""
    first = None
    timings = {}
    began = time.perf_counter()
    with _open(request) as stream:
        for line in stream:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[5:])
                timings = chunk.get("timings", timings)
                (choice,) = chunk["choices"]
                piece = choice["delta"].get("content") or choice["delta"].get("reasoning_content")
                if piece or choice["finish_reason"]:
                    text += piece or ""
                    first = first or time.perf_counter()
    if first is None:
        raise RuntimeError(f"{url} ended its stream without an answer.")
    return Reply(text, first - began, time.perf_counter() - first, timings)
