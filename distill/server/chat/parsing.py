"""Splits an answer into its thoughts, its text and its calls, while it is still being written.

Whatever may turn out to be a marker, or the space before one, is held back.
"""

from contextlib import suppress
from typing import Literal, NamedTuple

from distill.server.chat.layout import Layout
from distill.templates.stream import Reading, Stream

Kind = Literal["thoughts", "marked thoughts", "content", "call", "arguments"]


class Part(NamedTuple):
    """Marked thoughts are as they were written. A call's text is its tool's name."""

    kind: Kind
    text: str


class Parser:
    def __init__(self, layout: Layout) -> None:
        self.is_cut_short = False  # inside a call
        self._layout = layout
        self._stream = Stream()
        self._parts: list[Part] = []
        self._spaces = ""
        self._parsing = self._answer()

    def add(self, text: str, *, ended: bool) -> list[Part]:
        """Gives what this text adds."""
        self._stream.unread += text
        self._stream.has_ended = ended
        with suppress(EOFError):
            next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def _answer(self) -> Reading[None]:
        layout, stream = self._layout, self._stream
        form = layout.thinking
        thinks = layout.is_thinking
        if layout.may_think and not thinks:
            spaces = yield from stream.spaces()
            if thinks := bool((yield from stream.peek([form.opening]))):
                self._emit("marked thoughts", spaces + stream.take(len(form.opening)))
            else:
                stream.unread = spaces + stream.unread
        if thinks:
            yield from self._thoughts(form.closing)
        if lead := (yield from stream.peek([form.lead])):
            stream.take(len(lead))
        elif stream.may_become([form.lead]):
            return
        if (yield from self._content()):
            yield from self._calls()

    def _thoughts(self, closing: str) -> Reading[None]:
        def emit(text: str) -> None:
            self._emit("marked thoughts", text)
            self._emit_trimmed("thoughts", text)

        stream = self._stream
        self._emit("marked thoughts", (yield from stream.spaces()))
        if (yield from stream.until([closing], emit)):
            self._emit("marked thoughts", stream.take(len(closing)))
            self._emit("marked thoughts", (yield from stream.spaces()))
        self._spaces = ""

    def _content(self) -> Reading[bool]:
        """Says whether calls follow."""
        layout, stream = self._layout, self._stream
        if layout.tools and layout.calls.after_text and layout.schema is None:
            markers = layout.calls.markers
            calls = yield from stream.until(markers, lambda t: self._emit_trimmed("content", t))
            self._emit("content", "" if calls else self._spaces)
            return calls
        if (yield from stream.peek(layout.openings)) or stream.may_become(layout.openings):
            return bool(stream.unread)
        return (yield from stream.until([], lambda text: self._emit("content", text)))

    def _calls(self) -> Reading[None]:
        layout, stream = self._layout, self._stream
        form = layout.calls
        heads = {head: name for name in layout.tools for head in form.heads_of(name)}
        self.is_cut_short = True
        yield from stream.skip(len((yield from stream.peek(form.markers)) or "") + len(form.start))
        while (head := (yield from stream.peek(heads))) and not stream.may_become(heads):
            stream.take(len(head))
            self._emit("call", name := heads[head])
            schema = layout.tools[name].parameters
            yield from form.encoding.read(stream, schema, lambda t: self._emit("arguments", t))
            self.is_cut_short = False
            while not form.between or (form.tail + form.end).startswith(stream.unread):
                yield from stream.more()
            self.is_cut_short = True
            yield from stream.skip(len(form.tail + form.between))

    def _emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        self._parts.append(Part(kind, text))

    def _emit_trimmed(self, kind: Kind, text: str) -> None:
        """Holds back the white space at its end, until more text follows."""
        if said := text.rstrip():
            self._emit(kind, self._spaces + said)
            self._spaces = ""
        self._spaces += text[len(said) :]
