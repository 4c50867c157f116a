"""Holds what the kernel takes for granted about ggml to the library that is loaded."""

import ctypes
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from distill.kernel import layout
from distill.llamacpp.bindings.ggml import custom_graph, function


@cache
def mismatch() -> str | None:
    """Names the first thing that differs."""
    for name, number in layout.OPERATIONS.items():
        if function("ggml_op_name")(number) != name.encode():
            return f"number for {name}"
    for name in (*layout.QUANTISED, *layout.FLOATS):
        kind = GGMLQuantizationType[name]
        sizes = function("ggml_blck_size")(kind), function("ggml_type_size")(kind)
        if sizes != GGML_QUANT_SIZES[kind]:
            return f"block for {name}"
    return None if _tensors_match() else "layout for a tensor"


def _tensors_match() -> bool:
    """ggml makes a node, and we must read back all that it was given."""
    operation, data = 0x1230, 0x4560
    with custom_graph(operation, data) as (context, _, node):
        view = function("ggml_view_1d")(context, node, 1, 0)
        function("ggml_set_name")(view, b"view")
        made, seen = (
            np.frombuffer(ctypes.string_at(at, layout.TENSOR.itemsize), layout.TENSOR)[0]
            for at in (node, view)
        )
        settings = np.frombuffer(made["op_params"].tobytes(), layout.PARAMETERS)[0]
        pairs = [
            (made["op"], layout.OPERATIONS["CUSTOM"]),
            (made["flags"], layout.COMPUTED),
            (made[["type", "ne0", "ne1", "nb0", "nb1"]].item(), (0, 2, 3, 4, 8)),
            (made["data"], function("ggml_get_data")(node)),
            ((settings["operation"], settings["workspace"]), (operation, data)),
            (seen[["src0", "view_src", "extra"]].item(), (node, node, 0)),
            (seen["name"].partition(b"\0")[0], b"view"),
        ]
    return all(found == given for found, given in pairs)
