"""Runs llama.cpp's quantiser. A whole file gets its own process, which can be interrupted."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType, quant_shape_to_byte_shape

from distill.formats.quant import Quant
from distill.llamacpp.bindings.ggml import function
from distill.llamacpp.bindings.library import last_error, prepare
from distill.util.errors import DistillError
from distill.util.pieces import in_pieces


def quantised(
    matrix: np.ndarray, kind: GGMLQuantizationType, energies: np.ndarray | None = None
) -> np.ndarray:
    """Gives its bytes. It is rounded most finely where its inputs have the most `energies`."""
    rows = np.ascontiguousarray(matrix, np.float32).reshape(-1, matrix.shape[-1])
    data = np.empty(quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    importance = None
    if energies is not None:
        importance = (energies / (energies.mean() + 1e-20) + 1e-3).astype(np.float32).ctypes
    chunk = function("ggml_quantize_chunk")

    def convert(piece: slice) -> None:
        chunk(kind, rows[piece].ctypes, data[piece].ctypes, 0, *rows[piece].shape, importance)

    in_pieces(*rows.shape, convert)
    return data.reshape(*matrix.shape[:-1], -1)


def quantise(
    source: Path, out: Path, quant: Quant, *, head: Quant | None = None, f16_layers: int = 0
) -> None:
    """`head` is the type of the output head and the embedding, which the presets keep large.

    The first `f16_layers` blocks are left unquantised.
    """
    _run(source, out, quant, head.type.name if head else "", f16_layers)


def quantised_bytes(source: Path, quant: Quant) -> float:
    """Says what its tensors would take."""
    return float(_run(source, "", quant, "", 0)) * 2**20


def _run(source: Path, out: Path | str, quant: Quant, head: str, f16_layers: int) -> str:
    command = [
        sys.executable,
        "-m",
        __name__,
        *map(str, (source, out, quant.name, head, f16_layers)),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise DistillError(f"llama.cpp can't quantise to {quant.name}: {cause}. Try --quant F16.")
    return done.stdout


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _print_size(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if size := re.search(rb"quant size *= *([\d.]+) MiB", text):
        print(size[1].decode())


def _main(source: str, out: str, quant: str, head: str, f16_layers: str) -> None:
    prepare()
    params = llama_cpp.llama_model_quantize_default_params()
    share = "ALL" if quant == "F32" else "MOSTLY"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{share}_{quant}")
    params.allow_requantize = True
    if not out:
        params.dry_run = True
        llama_cpp.llama_log_set(_print_size, ctypes.c_void_p(0))
    override = llama_cpp.llama_model_tensor_override
    patterns = [rf"^blk\.{layer}\.".encode() for layer in range(int(f16_layers))]
    overrides = [override(pattern, GGMLQuantizationType.F16) for pattern in patterns]
    params.tt_overrides = (override * (len(overrides) + 1))(*overrides)  # ends in a null
    if head:
        params.output_tensor_type = params.token_embedding_type = GGMLQuantizationType[head]
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(params)):
        sys.exit(last_error())


if __name__ == "__main__":
    _main(*sys.argv[1:])
