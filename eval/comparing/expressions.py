"""Works out the value of a small Python expression from its syntax tree. Nothing in it is run."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

_LARGEST = 10**9  # Anything is done only to small numbers and short lists.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_CALLS: dict[str, Callable[..., Any]] = {
    call.__name__: call for call in (abs, bool, float, int, len, max, min, sorted, sum)
}
_FAULTS = (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


def value_of(source: str, names: Mapping[str, Any]) -> Any:
    """Gives None for anything but arithmetic, comparisons, slices and a few built-in functions."""
    try:
        return _value(ast.parse(source.strip(), mode="eval").body, names)
    except _FAULTS:
        return None


def _value(node: ast.expr | None, names: Mapping[str, Any]) -> Any:
    def of(*parts: ast.expr | None) -> list[Any]:
        return [_value(part, names) for part in parts]

    match node:
        case None:
            return None
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return names[name]
        case ast.List(items):
            return of(*items)
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](*of(operand))
        case ast.BinOp(left, sign, right):
            return _arithmetic(sign, *of(left, right))
        case ast.Compare(left, signs, rights):
            values = of(left, *rights)
            steps = zip(signs, values, values[1:], strict=False)
            return all(_OPERATORS[type(sign)](one, other) for sign, one, other in steps)
        case ast.BoolOp(sign, parts):
            return (all if isinstance(sign, ast.And) else any)(of(*parts))
        case ast.IfExp(test, then, otherwise):
            return _value(then if _value(test, names) else otherwise, names)
        case ast.Subscript(whole, place):
            return operator.getitem(*of(whole, place))
        case ast.Slice(start, stop, step):
            return slice(*of(start, stop, step))
        case ast.Call(ast.Name(name), arguments, []):
            return _CALLS[name](*of(*arguments))
    raise ValueError(node)


def _arithmetic(sign: ast.operator, left: Any, right: Any) -> Any:
    if max(abs(left), abs(right)) > _LARGEST or (isinstance(sign, ast.Pow) and abs(right) > 8):
        raise OverflowError
    return _OPERATORS[type(sign)](left, right)
