import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from distill.dropin.llama import Llama
from distill.dropin.opening import open_llama
from distill.llamacpp import place
from distill.templates.template import Template
from distill.util.errors import DistillError
from distill.util.progress import note, printable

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
    llama = open_llama(target, draft, draft_max, placement, context, seed, thinking)
    assert llama._lent
    model = llama._lent.model
    template = Template(model, thinking, clock=datetime.now)
    llama._format_chats(template.render, model.text([model.bos]), model.text([model.eos]))
    messages = [{"role": "system", "content": system}] if system else []
    timings = []
    for turn in _typed() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": turn})
        answer = ""
        for text, accepted in _answer(llama, messages, max_tokens, temperature):
            answer += text
            if not quiet:
                shown = "\t".join(map(printable, text.replace("\r", "").split("\t")))
                print(_ACCEPTED.format(shown) if colour and accepted else shown, end="", flush=True)
        messages.append({"role": "assistant", "content": answer})
        timings.append(llama.speculation.timings())
        if not quiet:
            print(flush=True)
            note(_speed(llama))
    return {"format": 1, "messages": messages, "timings": timings}


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _answer(
    llama: Llama, messages: list[Any], max_tokens: int | None, temperature: float
) -> Iterator[tuple[str, bool]]:
    """Yields pieces of text, and whether each was drafted. Old turns make way for new ones."""
    system = [message for message in messages if message["role"] == "system"]
    turns = messages[len(system) :]
    accepted = 0
    while True:
        try:
            chunks: Any = llama.create_chat_completion(
                system + turns, max_tokens=max_tokens, temperature=temperature, stream=True
            )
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
        accepted = llama.speculation.accepted
        yield chunk["choices"][0]["delta"].get("content", ""), accepted > before


def _speed(llama: Llama) -> str:
    counts = llama.speculation
    return (
        f"{counts.tokens + 1} tokens at {counts.tokens_per_second:.1f} a second, "
        f"{counts.tokens_per_step:.2f} a step; {counts.accepted} of {counts.drafted} drafted "
        f"were accepted; the first took {counts.prompt_seconds:.2f}s"
    )
