import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from distill.dropin.llama import Llama
from distill.dropin.opening import open_llama
from distill.llamacpp import place
from distill.server.answering import Answering, Usage
from distill.server.requests import Chat
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.progress import note, printable

_THOUGHTS = "reasoning_content"
_ACCEPTED = "\x1b[32m{}\x1b[0m"


def chat(
    target: str | Path,
    draft: str | Path | None = None,
    prompt: str | None = None,
    *,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float = 0.7,
    draft_max: int | None = None,
    colour: bool = False,
    quiet: bool = False,
    device: str = "auto",
    threads: int | None = None,
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    cache_type: str = "f16",
    context: int = 4096,
    seed: int | None = None,
    thinking: bool | None = None,
) -> dict[str, Any]:
    """Answers `prompt`, or else each line of standard input, printing as it goes unless `quiet`.

    With `colour`, drafted tokens that were accepted are green. Returns `messages`, and each
    answer's `timings`.
    """
    if not 0 <= temperature <= 100:
        raise DistillError(f"--temperature is {temperature}. Give a number from 0 to 100.")
    if max_tokens is not None and max_tokens < 1:
        raise DistillError(f"--max-tokens is {max_tokens}. Give 1 or more.")
    placement = place(device, threads, gpu_layers, draft_gpu_layers, n_cpu_moe, cache_type)
    llama = open_llama(target, draft, draft_max, placement, context, thinking)
    assert llama._lent
    template = Template(llama._lent.model, thinking, clock=datetime.now)
    answering = Answering(llama, template, "", seed, "deepseek", None)
    messages = [{"role": "system", "content": system}] if system else []
    settings = {"max_tokens": max_tokens, "temperature": temperature, "stream": True}
    timings = []
    for turn in _typed() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": turn})
        answer = {"role": "assistant", "content": ""}
        for part, text, accepted in _answer(answering, messages, settings):
            if not quiet:
                _show(text, part, answer, green=colour and accepted)
            answer[part] = answer.get(part, "") + text
        messages.append(answer)
        timings.append(llama.speculation.timings())
        if not quiet:
            print(flush=True)
            note(_speed(llama))
    return {"format": 1, "messages": messages, "timings": timings}


def _show(text: str, part: str, so_far: dict[str, str], *, green: bool) -> None:
    """Thinking goes to stderr, so that stdout has only the answer."""
    if part == "content" and _THOUGHTS in so_far and not so_far["content"]:
        print("\n", file=sys.stderr, flush=True)
    shown = "\t".join(map(printable, text.replace("\r", "").split("\t")))
    stream = sys.stderr if part == _THOUGHTS else sys.stdout
    print(_ACCEPTED.format(shown) if green else shown, end="", file=stream, flush=True)


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _answer(
    answering: Answering, messages: list[Any], settings: dict[str, Any]
) -> Iterator[tuple[str, str, bool]]:
    """Yields each piece's part and text, and whether it was drafted. Old turns make way for new."""
    system = [message for message in messages if message["role"] == "system"]
    turns = messages[len(system) :]
    accepted = 0
    while True:
        try:
            request = Chat.model_validate({"messages": system + turns} | settings)
            chunks = answering.chat(request, Usage())
            next(chunks)  # the role
            break
        except ValueError as error:
            if len(turns) == 1:
                raise DistillError(
                    f"the model can't take this message: {error}. Change it, or raise --context."
                ) from None
            turns = turns[2:]
    if dropped := len(messages) - len(system + turns):
        note(f"The first {dropped} messages no longer fit in --context, and are left out.")
    for chunk in chunks:
        before = accepted
        accepted = answering.llama.speculation.accepted
        for part, text in chunk["choices"][0]["delta"].items():
            yield part, text, accepted > before


def _speed(llama: Llama) -> str:
    counts = llama.speculation
    return (
        f"{counts.tokens + 1} tokens at {counts.tokens_per_second:.1f} a second, "
        f"{counts.tokens_per_step:.2f} a step; {counts.accepted} of {counts.drafted} drafted "
        f"were accepted; the first took {counts.prompt_seconds:.2f}s"
    )
