"""Writes the grammar of a whole answer: any thinking, and then text, JSON or tool calls."""

from collections.abc import Callable, Sequence

from distill.decode.grammars import Schema, json_rule
from distill.server.chat.layout import Layout
from distill.templates.lark import Lark, either
from distill.templates.parameters import Parameters


def answer_grammar(layout: Layout, special: dict[str, int]) -> str:
    used = " ".join(layout.markers)
    lark = Lark({text: token for text, token in special.items() if text and text in used})
    lead = lark.one_of(layout.thinking.leads)
    options = []
    thoughts_and_calls = []
    if layout.schema is not None and not layout.must_call:
        options.append(f"{lead} {lark.rule(json_rule(layout.schema, strict=layout.is_strict))}")
    if layout.tools:
        form = layout.calls
        calls = _calls(lark, layout, ("",) if form.markers else form.starts)
        starts = [f"{lark.text_until(m)} {lark.one_of(rest)}" for m, rest in form.markers.items()]
        options.append(f"SPACE? {lark.one_of(form.starts)} {calls}" if starts else calls)
        thoughts_and_calls = [f"{either(starts)} {calls}"] * bool(starts)
        if layout.schema is None and not layout.must_call:
            text = "TEXT" if starts else lark.text_not_starting(layout.openings)
            options += (f"{lead} {option}" for option in (text, *thoughts_and_calls))
    answer = lark.rule(either(options))
    # Some models begin a call without closing their thinking.
    closed = f"{lark.text_until(layout.thinking.closing)} SPACE? {answer}"
    thought = either([closed, *thoughts_and_calls])
    if layout.is_thinking:
        return lark.grammar(thought)
    opened = f"{lark.literal(layout.thinking.opening)} {thought}"
    return lark.grammar(either([answer, *[opened] * layout.may_think]))


def _calls(lark: Lark, layout: Layout, starts: Sequence[str]) -> str:
    """A start, a name and what surely follows are one lexeme, since text may start alike."""
    form = layout.calls
    sure = form.sure_middle
    middle = lark.one_of(own.removeprefix(sure) for own in form.middles)
    rests = {
        name: f"{middle} {form.encoding.rule(lark, tool, _in_json(lark, tool))}"
        for name, tool in layout.tools.items()
    }

    def after(starts: Sequence[str]) -> str:
        heads = {name: lark.one_of(start + name + sure for start in starts) for name in rests}
        return lark.rule(either(f"{heads[name]} {rest}" for name, rest in rests.items()))

    first, call = after(starts), after([""])
    several = form.betweens and layout.several
    more = f"(SPACE? {lark.one_of(form.betweens)} {call})*" if several else ""
    return lark.rule(f"{first} {more} {'SPACE?' * any(form.ends)} {lark.one_of(form.ends)}")


def _in_json(lark: Lark, tool: Parameters) -> Callable[[Schema], str]:
    name = f"the schema of {tool.name}"
    if tool.is_strict:
        json_rule(tool.root, name=name)
    return lambda part: lark.rule(
        json_rule(tool.standalone(part), strict=tool.is_strict, name=name)
    )
