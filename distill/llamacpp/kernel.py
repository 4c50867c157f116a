"""Builds our kernel on first use, and puts it into a context. Without it, only speed is lost."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

import llama_cpp
import numpy as np

from distill.errors import DistillError
from distill.gguf_file import GGUFFile
from distill.llamacpp.library import prepare
from distill.llamacpp.native import build
from distill.progress import note

SWITCH = "DISTILL_KERNEL"

_SOURCES = ("kernel.c", "products.c", "attention.c")
_WIDEST_HEAD, _ALWAYS_ALIBI = 256, ("bloom", "refact")

# Best first. Each has llama.cpp's names for what it needs, and the compiler's.
_AVX2 = {"AVX2": "-mavx2", "FMA": "-mfma", "F16C": "-mf16c"}
_AVX512 = _AVX2 | {"AVX512": "-mavx512bw"}
_KINDS = {"vnni": _AVX512 | {"AVX512_VNNI": "-mavx512vnni"}, "avx512": _AVX512, "avx2": _AVX2}


def attach(params: llama_cpp.llama_context_params) -> None:
    if kind := in_use():
        params.cb_eval = _callback(kind)


def attends(file: GGUFFile) -> bool:
    """Whether to turn flash attention on for a CPU. llama.cpp's own is slow for a few tokens."""

    def setting(key: str, default: int = 0) -> Any:
        return file.get(f"{file.architecture}.{key}", default)

    heads = max(np.max(setting("attention.head_count")), 1)
    size = setting("attention.key_length", setting("embedding_length") // heads)
    return bool(
        in_use()
        and size % 16 == 0
        and setting("attention.value_length", size) == size <= _WIDEST_HEAD
        and not (setting("attn_logit_softcapping") or setting("attention.max_alibi_bias"))
        and file.architecture not in _ALWAYS_ALIBI
        and "blk.0.attn_sinks.weight" not in file.tensors
    )


def in_use() -> str | None:
    """The kind of kernel that new contexts get."""
    allowed = list(_KINDS) if (asked := os.environ.get(SWITCH)) in (None, "") else [asked]
    kind = next((kind for kind in suitable() if kind in allowed), None)
    return kind if kind and _callback(kind) else None


@cache
def suitable() -> list[str]:
    """The kinds that use only instructions which this llama.cpp uses too."""
    prepare()
    # Another backend would abort at our operation, and another build may not match the headers.
    devices = llama_cpp.llama_cpp._lib.ggml_backend_dev_count()
    if sys.platform != "linux" or devices != 1 or "LLAMA_CPP_LIB_PATH" in os.environ:
        return []
    features = llama_cpp.llama_print_system_info().decode()
    return [kind for kind, needs in _KINDS.items() if all(f" {n} = 1" in features for n in needs)]


@cache
def _callback(kind: str) -> Any:
    try:
        function = build(_SOURCES, *_KINDS[kind].values()).take_over
    except DistillError as cause:
        note(
            f"Q8_0 models will run slower, as our kernel can't be built or loaded: {cause}. "
            f"Set $CC to a C compiler, or {SWITCH}=off to do without."
        )
        return None
    return ctypes.cast(function, llama_cpp.ggml_backend_sched_eval_callback)
