"""Keeps llama.cpp's AMX code from ending the process in an illegal instruction.

It sets its tiles up once in each thread. Some GCC releases optimise that away (GCC bug 114098), and
torch clears the tiles after using them on the same threads.
"""

import ctypes
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType

from distill.kernel.building import entry
from distill.llamacpp.bindings.blank import write_blank
from distill.llamacpp.bindings.ggml import on_threads
from distill.llamacpp.bindings.library import library_fingerprint, prepare, rebuild_command
from distill.util.errors import DistillError
from distill.util.files import cache_home, write_text
from distill.util.progress import note

_ASK_FOR_TILES = 158, 0x1023, 18  # arch_prctl; where it is refused, llama.cpp uses no AMX
_WIDTH = 32
# These are as llama.cpp sets them: a palette, and each tile's bytes and rows.
_SHAPES = np.zeros(64, np.uint8)
_SHAPES[0], _SHAPES[16:32:2] = 1, (64, 64, 32, 32, 64, 64, 64, 64)
_SHAPES[48:56] = 8, 8, 16, 16, 16, 16, 16, 16
_TRIAL = """
import os, sys, llama_cpp as l, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
model = l.llama_model_load_from_file(os.fsencode(sys.argv[1]), l.llama_model_default_params())
context = l.llama_init_from_model(model, l.llama_context_default_params())
sys.exit(l.llama_decode(context, l.llama_batch_get_one((l.llama_token * 4)(), 4)))
"""


def avoid_if_unsafe(params: llama_cpp.llama_model_params) -> None:
    if not params.vocab_only and _is_offered() and not in_use():
        params.use_extra_bufts = False


def restore_tiles(threads: int) -> None:
    """Call before each batch."""
    if in_use():
        on_threads(_restorer(), _SHAPES.ctypes.data, threads)


@cache
def in_use() -> bool:
    return _is_offered() and bool(_restorer()) and not _is_miscompiled()


def _is_offered() -> bool:
    prepare()
    built = sys.platform == "linux" and b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info()
    return built and ctypes.CDLL(None).syscall(*_ASK_FOR_TILES) == 0


@cache
def _restorer() -> int:
    with suppress(DistillError):  # the kernel fails alike, and says so
        return entry("vnni", "distill.kernel.amx:", "restore")
    return 0


def _is_miscompiled() -> bool:
    passed = cache_home() / "kernels" / f"amx-{library_fingerprint()}.passed"
    if passed.exists():
        return False
    status = _trial()
    if status == 0:
        with suppress(OSError):
            write_text(passed, "")
    elif status == -signal.SIGILL:
        note(
            "Quantised models will run slower: this llama-cpp-python's AMX code was miscompiled, "
            f'and is left unused. Rebuild it: CXXFLAGS="-fno-tree-dse -fno-dse" {rebuild_command()}'
        )
    return status == -signal.SIGILL


def _trial() -> int:
    """Gives the exit status of another process that runs a batch through a tiny model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.gguf")
        write_blank(path, _WIDTH, 1, GGMLQuantizationType.Q8_0)
        command = [sys.executable, "-c", _TRIAL, str(path)]
        return subprocess.run(command, capture_output=True, check=False).returncode
