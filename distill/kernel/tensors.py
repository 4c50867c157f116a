"""Reads ggml's tensors, in compiled code."""

from distill.kernel import layout
from distill.kernel.language import inline
from distill.kernel.records import Record, RecordOf, address_of, record

_Tensor, _Parameters = RecordOf(layout.TENSOR), RecordOf(layout.PARAMETERS)
PARAMETERS_AT, NAME_AT = (_Tensor.fields[name][1] for name in ("op_params", "name"))


@inline
def tensor(address: int) -> Record:
    return record(_Tensor, address)


@inline
def parameters_of(node: Record) -> Record:
    return record(_Parameters, address_of(node) + PARAMETERS_AT)


@inline
def row_at(source: Record, i: int, j: int, k: int) -> int:
    return source.data + i * source.nb1 + j * source.nb2 + k * source.nb3


@inline
def count_rows(source: Record) -> int:
    return source.ne1 * source.ne2 * source.ne3
