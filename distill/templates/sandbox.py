"""A model's chat template runs here. It can reach nothing, and can't run or grow without end."""

import json
from collections.abc import Sized
from functools import cache
from typing import Any

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError, safe_range

LONGEST_TEXT = 1 << 25
MOST_STEPS = 1 << 21
DEEPEST_CALL = 100


class _Generation(Extension):
    """Accepts transformers' tag around an answer, which changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Bounded(jinja2.Template):
    environment: "Sandbox"

    def render(self, *args: Any, **values: Any) -> str:
        self.environment.steps = 0
        parts = []
        length = 0
        for part in self.generate(*args, **values):
            _require(length := length + len(part), LONGEST_TEXT)
            parts.append(part)
        return "".join(parts)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})
    template_class = _Bounded

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        self.filters |= {"tojson": _to_json, "from_json": json.loads}
        self.globals["range"] = self._range
        self.steps = 0
        self._depth = 0

    def call(self, context: Any, function: Any, /, *args: Any, **options: Any) -> Any:
        """At Python's own limit, a model that is collected just then could not be freed."""
        self._depth += 1
        try:
            _require(self._depth, DEEPEST_CALL)
            return super().call(context, function, *args, **options)
        finally:
            self._depth -= 1

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sized) else x for x in (left, right)]
        if operator == "**":
            _require(abs(right) * len(str(left)), 1024)
        elif isinstance(left, Sized) or isinstance(right, Sized):
            _require(sizes[0] * sizes[1] if operator == "*" else sum(sizes), LONGEST_TEXT)
        return super().call_binop(context, operator, left, right)

    def _range(self, *bounds: int) -> range:
        self.steps += len(numbers := safe_range(*bounds))
        _require(self.steps, MOST_STEPS)
        return numbers


class LateTemplate:
    """Is compiled on first use, so a broken template fails only the chats that use it."""

    def __init__(self, source: str) -> None:
        self._compiled = cache(lambda: Sandbox().from_string(source))

    def render(self, **values: Any) -> str:
        return self._compiled().render(**values)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Takes its arguments in transformers' order."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _require(count: float, most: int) -> None:
    if count > most:
        raise SecurityError("it passed the limit on its size or its steps")
