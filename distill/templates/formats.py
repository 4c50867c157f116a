"""Says how each family of models marks its thinking and its tool calls.

One record gives the grammar that a model must follow, the parser, and the way to write an earlier
call, so those three can't disagree.
"""

from dataclasses import dataclass, field

from distill.templates.arguments import Encoding, GemmaEncoding, JsonEncoding, XmlEncoding

NAME = "NAME"  # stands for the tool's


@dataclass(frozen=True)
class ThinkingFormat:
    opening: str
    closing: str
    lead: str = ""  # comes before the answer, whether the model thought or not


@dataclass(frozen=True)
class CallFormat:
    """Calls are a marker, then a head, arguments and a tail for each, and then the end."""

    markers: tuple[str, ...]  # Here and in `heads`, the first is the usual one.
    heads: tuple[str, ...]
    tail: str = ""
    between: str | None = None  # None if there can be only one call.
    start: str = ""  # after the marker
    end: str = ""
    encoding: Encoding = field(default_factory=JsonEncoding)
    after_text: bool = True  # Otherwise an answer is either text or calls.
    short_ids: bool = False  # The template refuses an id unless it has nine characters.

    def heads_of(self, name: str) -> list[str]:
        return [head.replace(NAME, name) for head in self.heads]

    def openings(self, name: str) -> list[str]:
        """Lists the ways in which a first call of this tool can start."""
        return [m + self.start + head for m in self.markers for head in self.heads_of(name)]


_IN_JSON = '{"name": "NAME", "arguments": '

HERMES = CallFormat(("<tool_call>",), ("\n" + _IN_JSON,), "}\n</tool_call>", "\n<tool_call>")

# The first whose words all stand in a template is its format.
_CALLS: dict[tuple[str, ...], CallFormat] = {
    ("<|channel|>", "functions."): CallFormat(
        ("",),
        (
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            " to=functions.NAME<|channel|>commentary json<|message|>",
            "to=functions.NAME<|channel|>commentary json<|message|>",
        ),
        after_text=False,
    ),
    ("<|tool_call>call:",): CallFormat(
        ("<|tool_call>",), ("call:NAME",), "<tool_call|>", "<|tool_call>", encoding=GemmaEncoding()
    ),
    ("<tool_call>", "<function=", "<parameter="): CallFormat(
        ("<tool_call>",),
        ("\n<function=NAME>\n",),
        "</function>\n</tool_call>",
        "\n<tool_call>",
        encoding=XmlEncoding(),
    ),
    ("[TOOL_CALLS]", "[ARGS]"): CallFormat(
        ("[TOOL_CALLS]",), ("NAME[ARGS]",), between="[TOOL_CALLS]", short_ids=True
    ),
    ("[TOOL_CALLS]",): CallFormat(
        ("[TOOL_CALLS]",), (_IN_JSON,), "}", ", ", "[", "]", short_ids=True
    ),
    # Granite 3.1's tokenizer spells the marker otherwise than its template does.
    ("<|tool_call|>",): CallFormat(
        ("<|tool_call|>", "<tool_call>"), (_IN_JSON,), "}", ", ", "[", "]"
    ),
    ("<tool_call>", '"arguments'): HERMES,
    ("<|start_header_id|>", '"parameters": '): CallFormat(
        ("", "<|python_tag|>"),
        ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
        "}",
        "; ",
        after_text=False,
    ),
}

_THINKING = {
    "<|channel|>": ThinkingFormat(
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
    ),
    "<|channel>thought": ThinkingFormat("<|channel>thought", "<channel|>"),
    "[THINK]": ThinkingFormat("[THINK]", "[/THINK]"),
    "think>": ThinkingFormat("<think>", "</think>"),
}
USUAL_THINKING = _THINKING["think>"]


def call_format(template: str) -> CallFormat | None:
    return next((f for words, f in _CALLS.items() if all(w in template for w in words)), None)


def thinking_format(template: str) -> ThinkingFormat | None:
    return next((found for word, found in _THINKING.items() if word in template), None)
