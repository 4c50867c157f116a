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
from functools import cache, partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType

from distill.formats.gguf_writer import LazyTensor, blank_vocabulary, write_gguf
from distill.llamacpp.bindings.library import prepare
from distill.llamacpp.bindings.native import build
from distill.util.errors import DistillError
from distill.util.files import cache_home, fingerprint, write_text
from distill.util.progress import note

_ASK_FOR_TILES = 158, 0x1023, 18  # arch_prctl; where it is refused, llama.cpp uses no AMX
_WIDTH = 32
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
        _restorer()(threads)


@cache
def in_use() -> bool:
    return _is_offered() and _restorer() is not None and not _is_miscompiled()


def _is_offered() -> bool:
    prepare()
    built = sys.platform == "linux" and b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info()
    return built and ctypes.CDLL(None).syscall(*_ASK_FOR_TILES) == 0


@cache
def _restorer() -> Any:
    with suppress(DistillError):  # the kernel fails alike, and says so
        return build([Path(__file__).with_name("tiles.c")]).restore


def _is_miscompiled() -> bool:
    libraries = sorted(Path(llama_cpp.llama_cpp._lib._name).parent.glob("libggml-cpu*"))
    passed = cache_home() / "kernels" / f"amx-{fingerprint(libraries)}.passed"
    if passed.exists():
        return False
    status = _trial()
    if status == 0:
        with suppress(OSError):
            write_text(passed, "")
    elif status == -signal.SIGILL:
        note(
            "Quantised models will run slower: this llama-cpp-python's AMX code was miscompiled, "
            'and is left unused. Rebuild it: CXXFLAGS="-fno-tree-dse -fno-dse" pip install '
            f"--force-reinstall --no-cache-dir llama-cpp-python=={llama_cpp.__version__}"
        )
    return status == -signal.SIGILL


def _trial() -> int:
    """Gives the exit status of another process that runs a batch through a tiny model."""
    norms = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    layouts = dict.fromkeys(norms, ((_WIDTH,), Type.F32))
    for name in ("token_embd", *(f"blk.0.{part}" for part in parts)):
        layouts[name] = (_WIDTH, _WIDTH), Type.Q8_0  # type: ignore[assignment]
    tensors = {
        f"{name}.weight": LazyTensor.of_floats(dims, kind, partial(np.ones, dims, np.float32))
        for name, (dims, kind) in layouts.items()
    }
    sizes = dict.fromkeys(("context_length", "embedding_length", "feed_forward_length"), _WIDTH)
    sizes |= {"block_count": 1, "attention.head_count": 1}
    metadata = {f"llama.{key}": GGUFValue(n, GGUFValueType.UINT32) for key, n in sizes.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = GGUFValue(1e-5, GGUFValueType.FLOAT32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.gguf")
        write_gguf(path, "llama", metadata | blank_vocabulary("llama", _WIDTH), tensors)
        command = [sys.executable, "-c", _TRIAL, str(path)]
        return subprocess.run(command, capture_output=True, check=False).returncode
