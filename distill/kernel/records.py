"""Lets compiled code read and write the fields of a record that lies at some address.

Numba's own records are copied when a function returns one. Ours are only that address.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, int64, types
from numba.core.imputils import lower_setattr_generic
from numba.core.typing import templates
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from distill.kernel.language import primitive
from distill.kernel.vectors import first

Record = Any  # in annotations


class RecordOf(types.Type):
    """A field of any whole type is read as an int64."""

    def __init__(self, fields: np.dtype) -> None:
        self.fields = dict(fields.fields or {})
        self.size = fields.itemsize
        super().__init__("_".join(self.fields))

    def type_of(self, name: str) -> Any:
        kind = self.fields[name][0]
        return int64 if kind.kind == "i" else from_dtype(kind)


@register_model(RecordOf)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RecordOf) -> None:
        super().__init__(manager, kind, ir.IntType(64))


@infer_getattr
class _Fields(templates.AttributeTemplate):
    key = RecordOf

    def generic_resolve(self, kind: RecordOf, name: str) -> Any:
        return kind.type_of(name) if name in kind.fields else None


def _field(context: Any, builder: Any, kind: RecordOf, address: Any, name: str) -> Any:
    """Gives a pointer to it, and its type as it is stored."""
    stored, offset = from_dtype(kind.fields[name][0]), kind.fields[name][1]
    place = builder.add(address, address.type(offset))
    return builder.inttoptr(place, context.get_value_type(stored).as_pointer()), stored


@lower_getattr_generic(RecordOf)
def _get(context: Any, builder: Any, kind: RecordOf, address: Any, name: str) -> Any:
    pointer, stored = _field(context, builder, kind, address, name)
    return context.cast(builder, builder.load(pointer, align=1), stored, kind.type_of(name))


@lower_setattr_generic(RecordOf)
def _set(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    pointer, stored = _field(context, builder, signature.args[0], values[0], name)
    builder.store(context.cast(builder, values[1], signature.args[1], stored), pointer, align=1)


@primitive(first)
def record(builder: Any, kind: Any, _: Any, address: Any) -> Any:
    return address


@primitive(lambda pointer: int64)
def address_of(builder: Any, kind: Any, value: Any) -> Any:
    """Takes a record, or an array on the stack."""
    return value if value.type == kind else builder.ptrtoint(value, kind)
