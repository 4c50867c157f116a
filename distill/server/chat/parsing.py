"""Splits an answer into its thoughts, its text and its calls, while it is still being written.

Each part only ever grows, so a stream sends what was added. Whatever may turn out to be a marker,
or the space before one, is held back.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from distill.server.chat.layout import Layout


@dataclass
class Parsed:
    thoughts: str = ""
    marked_thoughts: str = ""  # as they were written, with their markers
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # the name, and JSON
    is_cut_short: bool = False  # inside a call


def parse(text: str, layout: Layout, *, ended: bool) -> Parsed:
    parsed = Parsed()
    form = layout.thinking
    opened = text if layout.is_thinking else None
    if layout.may_think and not layout.is_thinking:
        if text.lstrip().startswith(form.opening):
            opened = text.lstrip().removeprefix(form.opening)
        elif not ended and form.opening.startswith(text.lstrip()):
            return parsed
    rest = text
    if opened is not None:
        thoughts, closed, rest = opened.partition(form.closing)
        parsed.thoughts = (thoughts if closed or ended else _before(thoughts, form.closing)).strip()
        rest = rest.lstrip()
        parsed.marked_thoughts = text[: len(text) - len(rest)]
    if not _may_become(rest, [form.lead]):
        _read_answer(rest.removeprefix(form.lead), layout, ended, parsed)
    return parsed


def _read_answer(text: str, layout: Layout, ended: bool, parsed: Parsed) -> None:
    form = layout.calls
    if not layout.tools:
        parsed.content = text
        return
    if form.after_text and layout.schema is None:
        start = min((text.index(m) for m in form.markers if m in text), default=len(text))
        if calls := text[start:]:
            text = text[:start].rstrip()
        elif not ended:
            text = min((_before(text, marker) for marker in form.markers), key=len).rstrip()
        parsed.content = text
    elif text.startswith(tuple(layout.openings)) or _may_become(text, layout.openings):
        calls = text
    else:
        parsed.content = text
        return
    if calls:
        marker = max(filter(calls.startswith, form.markers), key=len, default="")
        parsed.is_cut_short = not _read_calls(calls, len(marker + form.start), layout, parsed)


def _read_calls(text: str, at: int, layout: Layout, parsed: Parsed) -> bool:
    """Says whether the last is whole."""
    form = layout.calls
    heads = {head: name for name in layout.tools for head in form.heads_of(name)}
    while True:
        rest = text[at:]
        head = max(filter(rest.startswith, heads), key=len, default=None)
        if head is None or _may_become(rest, heads):
            return False
        name = heads[head]
        arguments, end = form.encoding.read(text, at + len(head), layout.tools[name].parameters)
        parsed.calls.append((name, arguments))
        if end is None:
            return False
        if (form.tail + form.end).startswith(text[end:]) or not form.between:
            return True
        at = end + len(form.tail + form.between)


def _may_become(text: str, wholes: Iterable[str]) -> bool:
    return any(len(text) < len(whole) and whole.startswith(text) for whole in wholes)


def _before(text: str, marker: str) -> str:
    """Leaves off an ending that may be the start of the marker."""
    starts = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return text.removesuffix(next(filter(text.endswith, starts), ""))
