"""Builds a Lark grammar in which a marker may be a special token or ordinary text."""

import json
import re
from collections.abc import Iterable

_MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")


class Lark:
    """Each method gives an expression, and adds any rules that it needs."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special
        self._rules: dict[str, str] = {}  # names, by their definitions

    def grammar(self, start: str) -> str:
        rules = (f"{name}{definition}" for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"])

    def rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {body}", f"rule{len(self._rules)}")

    def literal(self, text: str) -> str:
        parts = []
        plain = ""
        for part in _MARKER.split(text):
            if part in self._special:
                parts += [quoted(plain)] * bool(plain) + [f"<[{self._special[part]}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(parts + [quoted(plain)] * bool(plain)) or '""'

    def text_until(self, marker: str) -> str:
        """It takes the marker too, even if a model spells out a special token."""
        spelt = self.rule(f"TEXT {quoted(marker)}", "[lazy]")
        literal = self.literal(marker)
        return either([spelt, f"TEXT {literal}"]) if literal != quoted(marker) else spelt

    def text_not_starting(self, starts: Iterable[str]) -> str:
        body = f": TEXT & ~({either(map(quoted, starts))} TEXT)"
        return self._rules.setdefault(body, f"TEXT{len(self._rules)}")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def markers_in(text: str) -> list[str]:
    return _MARKER.findall(text)
