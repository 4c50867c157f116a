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
        if not (thinks and (yield from self._thoughts(form.closing))):
            if lead := (yield from stream.peek(form.leads)):
                stream.take(len(lead))
            elif stream.may_become(form.leads):
                return
            if not (yield from self._content()):
                return
        self.is_cut_short = not (yield from layout.calls.read(stream, layout.tools, self._emit))

    def _thoughts(self, closing: str) -> Reading[bool]:
        """Says whether a call ended them."""

        def emit(text: str) -> None:
            self._emit("marked thoughts", text)
            self._emit_trimmed("thoughts", text)

        stream = self._stream
        self._emit("marked thoughts", (yield from stream.spaces()))
        markers = list(self._layout.calls.markers if self._layout.tools else ())
        has_ended = yield from stream.until([closing, *markers], emit)
        if is_closed := stream.unread.startswith(closing):
            self._emit("marked thoughts", stream.take(len(closing)))
            self._emit("marked thoughts", (yield from stream.spaces()))
        self._spaces = ""
        return has_ended and not is_closed

    def _content(self) -> Reading[bool]:
        """Says whether calls follow."""
        layout, stream = self._layout, self._stream
        if layout.tools and (markers := layout.calls.markers):
            if layout.schema is not None:  # Its JSON may have a marker in a string.
                yield from stream.spaces()
                if not ((yield from stream.peek(markers)) or stream.may_become(markers)):
                    markers = {}
            calls = yield from stream.until(markers, lambda t: self._emit_trimmed("content", t))
            self._emit("content", "" if calls else self._spaces)
            return calls
        if (yield from stream.peek(layout.openings)) or stream.may_become(layout.openings):
            return bool(stream.unread)
        return (yield from stream.until([], lambda text: self._emit("content", text)))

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
