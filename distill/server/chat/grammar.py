"""Writes the grammar of a whole answer: any thinking, and then text, JSON or tool calls."""

from functools import partial

from distill.decode.grammars import Schema, json_rule
from distill.server.chat.layout import Layout
from distill.templates.lark import Lark, either
from distill.templates.messages import Function


def answer_grammar(layout: Layout, special: dict[str, int]) -> str:
    lark = Lark(special)
    lead = lark.literal(layout.thinking.lead)
    options = []
    if layout.schema is not None and not layout.must_call:
        options.append(f"{lead} {lark.rule(json_rule(layout.schema))}")
    if layout.tools:
        form = layout.calls
        calls = _calls(lark, layout)
        options.append(f"{either(map(lark.literal, form.markers))} {calls}")
        if layout.schema is None and not layout.must_call:
            if form.after_text:
                text = either(map(lark.text_until, form.markers))
                options += [f"{lead} TEXT", f"{lead} {text} {calls}"]
            else:
                options.append(f"{lead} {lark.text_not_starting(layout.openings)}")
    thoughts = f"{lark.text_until(layout.thinking.closing)} SPACE?"
    if not layout.is_thinking:
        opening = lark.literal(layout.thinking.opening)
        thoughts = f"({opening} {thoughts})?" if layout.may_think else ""
    return lark.grammar(f"{thoughts} {either(options)}")


def _calls(lark: Lark, layout: Layout) -> str:
    """Gives all that follows the marker."""
    form = layout.calls
    call = lark.rule(either(_call(lark, layout, tool) for tool in layout.tools.values()))
    more = f"({lark.literal(form.between)} {call})*" if form.between and layout.several else ""
    return lark.rule(f"{lark.literal(form.start)} {call} {more} {lark.literal(form.end)}")


def _call(lark: Lark, layout: Layout, tool: Function) -> str:
    form = layout.calls
    schema: Schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    rule = partial(json_rule, lenient=tool.strict is False, name=f"the schema of {tool.name}")
    rule(schema)  # Every notation can then count on a sound schema.
    shared = {word: schema[word] for word in ("$defs", "definitions") if word in schema}

    def in_json(part: Schema) -> str:
        return lark.rule(rule(part | shared))

    head = either(map(lark.literal, form.heads_of(tool.name)))
    return f"{head} {form.encoding.rule(lark, schema, in_json)} {lark.literal(form.tail)}"
