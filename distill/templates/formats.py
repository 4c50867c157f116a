"""Says how a model marks its thinking and its tool calls.

One record gives the grammar that a model must follow, the parser, and the way to write an earlier
call, so those three can't disagree. Most are derived from the chat template.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, Literal

from distill.templates.arguments import Encoding, JsonEncoding
from distill.templates.lark import ANY_ID, ID_PATTERN
from distill.templates.parameters import Parameters
from distill.templates.stream import Reading, Stream
from distill.util.tokens import shared_prefix

MARKER = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")

EmitCall = Callable[[Literal["call", "arguments"], str], object]


@dataclass(frozen=True)
class ThinkingFormat:
    opening: str
    closing: str
    leads: tuple[str, ...] = ("",)  # One comes before the answer, whether it thought or not.


@dataclass(frozen=True)
class CallFormat:
    """Calls are a start, a name, a middle and arguments, with a between for each more, and an end.

    The first of each is the usual one.
    """

    starts: tuple[str, ...]
    middles: tuple[str, ...]
    betweens: tuple[str, ...]  # With none, there can be only one call.
    ends: tuple[str, ...]
    encoding: Encoding = field(default_factory=JsonEncoding)

    @cached_property
    def markers(self) -> dict[str, list[str]]:
        """Gives what tells calls from the text before them, with the rest of each start.

        If there is none, an answer is either text or calls.
        """
        markers: dict[str, list[str]] = {}
        for start in self.starts:
            if not (marker := MARKER.match(start) or re.match(f"<[^{ANY_ID}]+", start)):
                return {}
            markers.setdefault(marker[0], []).append(start[marker.end() :])
        return markers

    @property
    def texts(self) -> list[str]:
        return [*self.starts, *self.middles, *self.betweens, *self.ends, self.encoding.markers]

    @property
    def sure_middle(self) -> str:
        """Gives what all middles start with, short of any marker that they part in."""
        shared = self.middles[0][: shared_prefix(self.middles)]
        return shared if len(self.middles) == 1 else re.split(r"[<\[]", shared)[0]

    def openings(self, name: str) -> list[str]:
        """Lists the ways in which a first call of this tool starts, as far as they are certain."""
        return [(start + name + self.sure_middle).partition(ANY_ID)[0] for start in self.starts]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Takes each one's name and arguments, which are written in JSON."""
        texts = (
            name
            + self.middles[0]
            + (own if isinstance(own, str) else json.dumps(own, ensure_ascii=False))
            for name, own in calls
        )
        text = self.starts[0] + "".join(self.betweens[:1]).join(texts) + self.ends[0]
        return text.replace(ANY_ID, "0")

    def read(
        self, stream: Stream, tools: Mapping[str, Parameters], emit: EmitCall
    ) -> Reading[bool]:
        """Takes calls that follow the grammar. Says whether the last of them is whole."""
        names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
        # Where nothing closes a name, it may be the start of a longer one.
        middle = _pattern(self.middles) if all(self.middles) else r"(?=[^\w.:-])"
        head = re.compile(rf"\s*{_pattern(self.starts)}({names}){middle}")
        later = re.compile(rf"\s*{_pattern(self.betweens)}({names}){middle}")
        is_whole = False
        try:
            while True:
                while not (found := head.match(stream.unread)):
                    yield from stream.more()
                stream.take(found.end())
                emit("call", found[1])
                is_whole, head = False, later
                yield from self.encoding.read(
                    stream, tools[found[1]], lambda t: emit("arguments", t)
                )
                is_whole = True
        except EOFError:
            rest = stream.unread.strip()
            is_end = re.fullmatch(_pattern(self.ends), rest)
            return is_whole and bool(is_end or any(end.startswith(rest) for end in self.ends))


def _pattern(texts: Iterable[str]) -> str:
    options = (ID_PATTERN.join(map(re.escape, text.split(ANY_ID))) for text in texts)
    return f"(?:{'|'.join(options) or '(?!)'})"


def _in_json(starts: Sequence[str], between: str, end: str) -> CallFormat:
    name = '{"name": "'
    return CallFormat(
        tuple(start + name for start in starts),
        ('", "arguments": ',),
        (f"}}{between}{name}",),
        (f"}}{end}",),
    )


HERMES = _in_json(["<tool_call>\n"], "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")

_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_IS_JSON = (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")
_TYPED = '{"type": "function", "name": "'

# Models write these, though their templates show no calls, or other ones. The first whose words
# all stand in a template is its own.
_UNSHOWN: dict[tuple[str, ...], CallFormat] = {
    ("<|channel|>", "functions."): CallFormat(
        (*(f"{channel} to=functions." for channel in _CHANNELS), " to=functions.", "to=functions."),
        tuple(
            f"{channel}{form}<|message|>" for channel, form in product(("", *_CHANNELS), _IS_JSON)
        ),
        (),
        ("",),
    ),
    # Granite 3.1's tokenizer spells the marker otherwise than its template does.
    ("<|tool_call|>",): _in_json(["<|tool_call|>[", "<tool_call>["], ", ", "]"),
    ("<|start_header_id|>", '"parameters": '): CallFormat(
        tuple(tag + start for tag in ("", "<|python_tag|>") for start in ('{"name": "', _TYPED)),
        ('", "parameters": ',),
        ('}; {"name": "', "}; " + _TYPED),
        ("}",),
    ),
}

_THINKING = {
    "<|channel|>": ThinkingFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        tuple(f"<|channel|>final{form}<|message|>" for form in reversed(_IS_JSON)),
    ),
    "<|channel>thought": ThinkingFormat("<|channel>thought", "<channel|>"),
    "[THINK]": ThinkingFormat("[THINK]", "[/THINK]"),
}
USUAL_THINKING = ThinkingFormat("<think>", "</think>")


def unshown_format(template: str) -> CallFormat | None:
    return next((f for words, f in _UNSHOWN.items() if all(w in template for w in words)), None)


def thinking_format(template: str) -> ThinkingFormat | None:
    if known := next((found for word, found in _THINKING.items() if word in template), None):
        return known
    tags = Counter(re.findall(r"</?((?:\w+:)?think(?::\w+)?)>", template)).most_common(1)
    return ThinkingFormat(f"<{tags[0][0]}>", f"</{tags[0][0]}>") if tags else None
