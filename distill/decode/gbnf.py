"""Writes GBNF in llguidance's dialect of Lark, with its meaning unchanged.

llguidance takes the longest match of each terminal, and never goes back. Two kinds of grammar
leave it no choice to get wrong: one that is a single terminal, and one whose terminals are single
characters. The first is faster, but can't be recursive.
"""

import re
from graphlib import CycleError, TopologicalSorter

from llguidance import LLMatcher
from llguidance import gbnf_to_lark as parsing

from distill.decode.grammars import Grammar, require_few_rules

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)
_IN_A_CLASS = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


def gbnf_grammar(gbnf: str) -> Grammar | None:
    """Gives None for one that only llama.cpp may be able to read."""
    try:
        rules = parsing.GrammarParser().parse(_ESCAPE.sub(_unescaped, gbnf))
    except Exception:  # The parser raises whatever it trips on.
        return None
    require_few_rules(len(rules), "the grammar")
    for prefix in ("rule",) if _is_recursive(rules) else ("TERMINAL", "rule"):
        names = {name: f"{prefix}{number}" for number, name in enumerate(rules)}
        try:
            lines = [f"{names[n]}: {_written(r.alternatives, names)}" for n, r in rules.items()]
            lark = "\n".join([f"start: {names['root']}", *lines])
        except (KeyError, RecursionError):
            return None
        if not LLMatcher.validate_grammar(lark):
            return Grammar(lark)
    return None


def _is_recursive(rules: dict[str, parsing.RuleNode]) -> bool:
    def used(node: parsing.ASTNode) -> list[str]:
        own = [node.name] if isinstance(node, parsing.RuleRefNode) else []
        return own + [name for child in node.children() for name in used(child)]

    try:
        TopologicalSorter({name: used(rule) for name, rule in rules.items()}).prepare()
    except (CycleError, RecursionError):
        return True
    return False


def _written(node: parsing.ASTNode, names: dict[str, str]) -> str:
    parts = [_written(child, names) for child in node.children()]
    match node:
        case parsing.RuleRefNode():
            return names[node.name]
        case parsing.RegexNode(rx="."):
            return "/(?s:.)/"
        case parsing.RegexNode():
            negated = "^" * node.rx.startswith("[^")
            ranges = _IN_A_CLASS.findall(node.rx[1 + len(negated) : -1])
            listed = "".join("-".join(map(_code, filter(None, ends))) for ends in ranges)
            return f"/[{negated}{listed}]/"
        case parsing.LiteralNode():
            parts = [f"/{_code(character)}/" for character in _CHARACTER.findall(node.value)]
        case parsing.RepetitionNode(min_times=0, max_times=0):
            parts = []
        case parsing.RepetitionNode():
            return f"({parts[0]}){{{node.min_times},{node.max_times or ''}}}"
        case parsing.AlternativeNode():
            return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'


def _code(character: str) -> str:
    """Writes it by its number, which means nothing else in a regular expression."""
    if character.startswith("\\x"):
        return character
    plain = _ESCAPED.get(character[1], character[1]) if len(character) > 1 else character
    return f"\\x{{{ord(plain):x}}}"


def _unescaped(escape: re.Match[str]) -> str:
    """The parser drops the leading zeros of a code point."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else f"\\x{code:02x}"
