"""Builds a Lark grammar in which a marker may be a special token or ordinary text."""

import json
import re
from collections.abc import Iterable, Sequence

ANY_ID = "\0"  # stands for a call's id or number in a format's text
ID_PATTERN = "[A-Za-z0-9_.:-]{1,64}"
MOST_MEMBERS = 64  # llguidance has so many bits to mark those that were written.

_ITSELF = "\1"


class Lark:
    """Each method gives an expression, and adds any rules that it needs."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special
        markers = map(re.escape, sorted([*special, ANY_ID], key=len, reverse=True))
        self._markers = re.compile(f"({'|'.join(markers)})")
        self._rules: dict[str, str] = {}  # names, by their definitions

    def grammar(self, start: str) -> str:
        rules = (name + body.replace(_ITSELF, name) for body, name in self._rules.items())
        terminals = r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/", f"ID: /{ID_PATTERN}/"
        return "\n".join([f"start: {start}", *rules, *terminals])

    def rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"rule{len(self._rules)}")

    def terminal(self, body: str) -> str:
        return self._rules.setdefault(f" : {body}", f"TEXT{len(self._rules)}")

    def literal(self, text: str) -> str:
        return " ".join(map(self._piece, filter(None, self._markers.split(text)))) or '""'

    def one_of(self, texts: Iterable[str]) -> str:
        return self.rule(either(map(self.literal, texts)))

    def text_until(self, marker: str, text: str = "TEXT") -> str:
        """It takes the marker too, even if a model spells out a special token."""
        if text != "TEXT":
            text = self.terminal(f"({text}) & ~(TEXT {quoted(marker)} TEXT)")
        spelt = self.rule(f"{text} {quoted(marker)}", "[lazy]")
        if not (special := self._markers.search(marker)):
            return spelt
        before, rest = marker[: special.start()], marker[special.start() :]
        text = self.terminal(f"{text} {quoted(before)}") if before else text
        return either([spelt, f"{text} {self.literal(rest)}"])

    def text_not_starting(self, starts: Iterable[str]) -> str:
        return self.terminal(f"TEXT & ~({either(map(quoted, starts))} TEXT)")

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], other: str | None, between: str
    ) -> str:
        """Gives each required member once, and each optional one at most once. `other` repeats."""
        members = [self.rule(member) for member in (*required, *optional)]
        marked, others = members[:MOST_MEMBERS], members[MOST_MEMBERS:]
        others += [self.rule(other)] if other else []
        count = min(len(required), MOST_MEMBERS)
        between = self.rule(between)
        options = ['""' + f" %if is_ones([0:{count}])" * bool(count)]
        options += (
            f"{between} {member} {_ITSELF}::set_bit({n}) %if bit_clear({n})"
            for n, member in enumerate(marked)
        )
        options += (f"{between} {member} {_ITSELF}::_" for member in others)
        if not marked:
            return f"({others[0]} ({between} {others[0]})*)?" if others else '""'
        rest = self.rule(" | ".join(options), "::_")
        first = [f"{member} {rest}::{hex(1 << n)}" for n, member in enumerate(marked)]
        first += [f"{member} {rest}::0x0" for member in others]
        return self.rule(" | ".join(first + ['""'] * (not count)))

    def _piece(self, text: str) -> str:
        if text in self._special:
            return f"<[{self._special[text]}]>"
        return "ID" if text == ANY_ID else quoted(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
