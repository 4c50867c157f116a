"""Gives a thread the AMX tile shapes that llama.cpp's code expects. Our own code uses no AMX."""

from typing import Any

from llvmlite import ir

from distill.kernel.language import primitive
from distill.kernel.memory import nothing
from distill.kernel.team import OPERATION


@primitive(nothing)
def _load_shapes(builder: Any, _: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [address.type])
    builder.asm(kind, "ldtilecfg ($0)", "r,~{memory}", [address], True)


def restore(node: int, thread: int, threads: int, shapes: int) -> None:
    _load_shapes(shapes)


def entries(_: str) -> dict[Any, Any]:
    return {restore: OPERATION}
