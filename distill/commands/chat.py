import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from distill.commands.opening import EngineConfig, open_engine
from distill.decode.proposers import require_length
from distill.decode.speculation import Speculation
from distill.engine.engine import Engine
from distill.engine.events import End, Text
from distill.engine.request import Request
from distill.options import ChatOptions, command
from distill.server.answering import Answering, ContextFull, Defaults
from distill.server.replies import ChatReply
from distill.server.requests import Chat
from distill.templates.template import Messages, Template
from distill.util.errors import BadValue, DistillError
from distill.util.progress import note, printable

_MOST_ROOM = 4096  # tokens that are kept free for an answer of no stated length
_ACCEPTED = "\x1b[32m{}\x1b[0m"


@command(ChatOptions)
def chat(options: ChatOptions) -> dict[str, Any]:
    """Answers `prompt`, or else each line of standard input, printing as it goes unless `quiet`.

    With `colour`, drafted tokens that were accepted are green. Returns `messages`, and each
    answer's `timings`.
    """
    temperature, max_tokens = options.temperature, options.max_tokens
    if not 0 <= temperature <= 100:
        raise DistillError(f"--temperature is {temperature}. Give a number from 0 to 100.")
    if max_tokens is not None and max_tokens < 1:
        raise DistillError(f"--max-tokens is {max_tokens}. Give 1 or more.")
    placement = options.place()
    require_length(options.draft_max)
    engine = open_engine(
        options.target, options.draft, placement, options.thinking, EngineConfig(options.context)
    )
    template = Template(engine.context.model, options.thinking, clock=datetime.now)
    answering = Answering(
        template, "", engine.context.size, Defaults(options.seed, options.draft_max)
    )
    window = _Window(answering, {"max_tokens": max_tokens, "temperature": temperature})
    messages = [{"role": "system", "content": options.system}] if options.system else []
    timings = []
    for turn in _typed() if options.prompt is None else [options.prompt]:
        messages.append({"role": "user", "content": turn})
        request, reply = window.next_of(messages)
        counts = _answer(engine, request, reply, None if options.quiet else _Screen(options.colour))
        messages.append(reply.whole()["choices"][0]["message"])
        timings.append(counts.timings())
        if not options.quiet:
            print(flush=True)
            note(_speed(counts))
    return {"format": 1, "messages": messages, "timings": timings}


class _Window:
    """Leaves out the oldest turns, half of the context at a time, so that most turns reuse it."""

    def __init__(self, answering: Answering, settings: dict[str, Any]) -> None:
        self._answering = answering
        self._settings = settings
        self._dropped = 0
        size = answering.context
        self._most = size - min(settings["max_tokens"] or min(size // 4, _MOST_ROOM), size // 2)

    def next_of(self, messages: Messages) -> tuple[Request, ChatReply]:
        start = int(messages[0]["role"] == "system")
        before = self._dropped
        most = self._most
        while True:
            turns = messages[start + self._dropped :]
            asked = Chat.model_validate({"messages": messages[:start] + turns} | self._settings)
            if len(turns) == 1 or len(self._answering.turns.next_of(asked).prompt) <= most:
                break
            self._dropped += 2 * max(len(turns) // 16, 1)
            most = self._most // 2
        if self._dropped > before:
            note(
                f"The first {self._dropped} messages no longer fit in --context, and are left out."
            )
        try:
            job = self._answering.chat(asked)
        except ContextFull as error:
            raise BadValue(f"the model can't take this message: {error}") from None
        assert isinstance(job.reply, ChatReply)
        return next(job.requests), job.reply


class _Screen:
    """Thinking goes to stderr, so that stdout has only the answer."""

    def __init__(self, colour: bool) -> None:
        self._colour = colour
        self._is_thinking = False

    def show(self, kind: str, text: str, was_drafted: bool) -> None:
        if self._is_thinking and kind != "thoughts":
            print("\n", file=sys.stderr, flush=True)
        self._is_thinking = kind == "thoughts"
        shown = "\t".join(map(printable, text.replace("\r", "").split("\t")))
        shown = _ACCEPTED.format(shown) if self._colour and was_drafted else shown
        print(shown, end="", file=sys.stderr if self._is_thinking else sys.stdout, flush=True)


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _answer(
    engine: Engine, request: Request, reply: ChatReply, screen: _Screen | None
) -> Speculation:
    sequence = engine.submit(request)
    for event in engine.events_of(sequence):
        if isinstance(event, Text | End):
            for kind, text in reply.parts(0, event):
                if screen:
                    screen.show(kind, text, isinstance(event, Text) and event.was_drafted)
    return sequence.counts


def _speed(counts: Speculation) -> str:
    return (
        f"{counts.tokens + 1} tokens at {counts.tokens_per_second:.1f} a second, "
        f"{counts.tokens_per_step:.2f} a step; {counts.accepted} of {counts.drafted} drafted "
        f"were accepted; the first took {counts.prompt_seconds:.2f}s"
    )
