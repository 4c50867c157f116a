"""500 mixed requests from 8 clients, some of which hang up: no wrong answer, and no growth.

The right answers are the same server's, asked one at a time and with no draft. A prompt's logits
vary with how much of it was cached, so each is asked twice.

Usage: python -m benchmarks.soak TARGET DRAFT
"""

import json
import random
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import psutil

from benchmarks.common import conclude
from benchmarks.servers import serving
from distill.data.prompts import built_in_prompts

REQUESTS, CLIENTS, TOKENS = 500, 8, 12
KINDS = ("chat", "stream", "completion", "json", "sampled", "leaves", "vanishes", "bad")
TEXTS = [prompt.messages[0]["content"][:80] for prompt in built_in_prompts()[:8]]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def ask(client: openai.OpenAI, kind: str, text: str, **extra: Any) -> str | None:
    """None where any answer will do."""
    options = {"model": "any", "max_tokens": TOKENS, "temperature": 0, "extra_body": extra}
    chat = options | {"messages": [{"role": "user", "content": text}]}
    create = client.chat.completions.create
    if kind == "completion":
        return client.completions.create(prompt=text, **options).choices[0].text
    if kind == "stream":
        return "".join(c.choices[0].delta.content or "" for c in create(**chat, stream=True))
    if kind == "json":
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    elif kind == "sampled":
        return None if create(**chat | {"temperature": 0.9}).usage.completion_tokens else ""
    elif kind == "leaves":
        with create(**chat | {"max_tokens": 500}, stream=True) as stream:
            return None if next(stream) else ""
    elif kind == "vanishes":
        body = json.dumps({"prompt": text, "max_tokens": 500})
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            return time.sleep(0.05)
    elif kind == "bad":
        chat["max_tokens"] = 0
    try:
        return create(**chat).choices[0].message.content
    except openai.BadRequestError:
        return "refused"


def main(target: str, draft: str) -> None:
    command = [sys.executable, "-m", "distill", "serve", "--target", target, "--draft", draft]
    with serving(command) as url, ThreadPoolExecutor(CLIENTS) as clients:
        client, rng = (
            openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0),
            random.Random(0),
        )
        (server,) = psutil.Process().children()
        forms = [(kind, text) for kind in KINDS for text in TEXTS]
        right = {form: {ask(client, *form, draft_max=0) for _ in range(2)} for form in forms}
        for text in TEXTS:
            right["chat", text] = right["stream", text] = (
                right["chat", text] | right["stream", text]
            )
        asked, memory, wrong, began = rng.choices(forms, k=REQUESTS), [], [], time.monotonic()
        for form, answer in zip(asked, clients.map(lambda f: ask(client, *f), asked), strict=True):
            memory.append(server.memory_info().rss / 2**20)
            if answer not in right[form]:
                wrong.append([*form, answer, sorted(right[form])])
        seconds = time.monotonic() - began
    peaks = [max(memory[start : start + 100]) for start in range(0, REQUESTS, 100)]
    kinds = Counter(kind for kind, _ in asked)
    conclude(
        {**kinds, "seconds": seconds, "peak MiB by hundred": peaks, "wrong": wrong},
        {
            "no wrong answer": not wrong,
            "memory within 1% of the second hundred's": peaks[-1] < 1.01 * peaks[1],
        },
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
