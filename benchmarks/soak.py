"""500 mixed requests from 32 clients, some of which hang up: no wrong answer, and no growth.

The right answers are the same server's, asked one at a time and with no draft. Off our kernel, a
prompt's logits vary with how much of it was cached, so each is asked twice.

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

REQUESTS, CLIENTS, TOKENS = 500, 32, 12
KINDS = (
    *("chat", "stream", "completion", "json", "sampled", "leaves", "vanishes", "bad"),
    *("tool", "streamed tool", "grammar", "response", "two", "continued"),
)
TEXTS = [prompt.messages[0]["content"][:80] for prompt in built_in_prompts()[:4]]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}]
CACHE_LIMIT = "16MiB"  # It fills within the first hundred requests.


def ask(client: openai.OpenAI, kind: str, text: str, **extra: Any) -> str | None:
    """None where any answer will do."""
    options = {"model": "any", "max_tokens": TOKENS, "temperature": 0, "extra_body": extra}
    chat = options | {"messages": [{"role": "user", "content": text}]}
    create = client.chat.completions.create
    if kind == "completion":
        return client.completions.create(prompt=text, **options).choices[0].text
    if kind == "stream":
        return "".join(c.choices[0].delta.content or "" for c in create(**chat, stream=True))
    if kind == "response":
        own = {"max_output_tokens": options.pop("max_tokens")}
        return client.responses.create(input=text, **options, **own).output_text
    if kind == "two":
        return "|".join(choice.message.content for choice in create(**chat, n=2).choices)
    if kind == "tool":
        (choice,) = create(**chat, tools=TOOLS, tool_choice="required").choices
        return choice.message.tool_calls[0].function.arguments
    if kind == "streamed tool":
        chunks = create(**chat, tools=TOOLS, tool_choice="required", stream=True)
        calls = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
        return "".join(call.function.arguments for call in calls)
    if kind == "grammar":
        extra["grammar"] = 'root ::= [a-z ]+ "."'
    elif kind == "continued":
        chat["messages"].append({"role": "assistant", "content": "Well,"})
    elif kind == "json":
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    elif kind == "sampled":
        return None if create(**chat | {"temperature": 0.9}).usage.completion_tokens else ""
    elif kind == "leaves":
        with create(**chat | {"max_tokens": 500}, stream=True) as stream:
            return None if next(stream) else ""
    elif kind == "vanishes":
        body = json.dumps({"prompt": text, "max_tokens": 500})
        head = (
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        )
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            return time.sleep(0.05)
    elif kind == "bad":
        extra["json_schema"] = {"type": "array", "uniqueItems": True}
    try:
        return create(**chat).choices[0].message.content
    except openai.BadRequestError:
        return "refused"


def main(target: str, draft: str) -> None:
    command = [sys.executable, "-m", "distill", "serve", "--target", target, "--draft", draft]
    with (
        serving([*command, "--cache-limit", CACHE_LIMIT]) as url,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
        server = max(psutil.Process().children(), key=psutil.Process.create_time)
        forms = [(kind, text) for kind in KINDS for text in TEXTS]
        right = {form: {ask(client, *form, draft_max=0) for _ in range(2)} for form in forms}
        for text in TEXTS:
            right["chat", text] = right["stream", text] = (
                right["chat", text] | right["stream", text]
            )
        asked = random.Random(0).choices(forms, k=REQUESTS)
        memory = []
        wrong = []
        began = time.monotonic()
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
