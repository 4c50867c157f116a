"""Runs llama.cpp's quantiser in a process of its own, since nothing else can interrupt it."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import llama_cpp
from gguf import GGMLQuantizationType

from distill.formats.quant import Quant
from distill.llamacpp.bindings.library import last_error, prepare
from distill.util.errors import DistillError


def quantise(
    source: Path, out: Path, quant: Quant, *, head: Quant | None = None, f16_layers: int = 0
) -> None:
    """`head` is the type of the output head and the embedding, which the presets keep large.

    The first `f16_layers` blocks are left unquantised.
    """
    settings = source, out, quant.name, head.type.name if head else "", f16_layers
    command = [sys.executable, "-m", __name__, *map(str, settings)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise DistillError(f"llama.cpp can't quantise to {quant.name}: {cause}. Try --quant F16.")


def _main(source: str, out: str, quant: str, head: str, f16_layers: str) -> None:
    prepare()
    params = llama_cpp.llama_model_quantize_default_params()
    share = "ALL" if quant == "F32" else "MOSTLY"
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{share}_{quant}")
    params.allow_requantize = True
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
