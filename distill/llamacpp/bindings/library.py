"""Handles the process-wide parts of llama.cpp: its start-up and its log."""

import atexit
import ctypes
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import _logger
from llama_cpp._ctypes_extensions import load_shared_library

from distill.util.errors import DistillError
from distill.util.files import fingerprint

# Metal aborts at exit if any of its memory is still held. Elsewhere, freeing then is only a risk,
# since another thread may be in a pass.
FREES_AT_EXIT = sys.platform == "darwin"

_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=3)
_windowed: set[int] = set()
_WINDOWED = re.compile(rb"load_tensors: layer +(\d+) .*is_swa = 1")


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())
    elif layer := _WINDOWED.match(text):
        _windowed.add(int(layer[1]))
    # A stock Llama has said how verbose to be. Python drops its logger as it exits.
    if _logger.logger and _logger.logger.level:
        _logger.llama_log_callback(level, text.decode(errors="replace").encode(), None)


@cache
def _initialise() -> None:
    llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    if path := os.environ.get("GGML_BACKEND_PATH"):  # llama.cpp's own programs load this too.
        load = symbol("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)
        if not load(os.fsencode(path)):
            raise DistillError(f"GGML_BACKEND_PATH names no back end: {last_error()}. Unset it.")


def symbol(name: str, *signature: Any) -> Any:
    """Finds a C function. Windows does not look for it in a library's dependencies."""
    for part in ("llama", "ggml", "ggml-base", "ggml-cpu"):
        if hasattr(library := load_shared_library(part, llama_cpp.llama_cpp._base_path), name):
            return ctypes.CFUNCTYPE(*signature)((name, library))
    raise DistillError(f"this build of llama.cpp hides {name}. Install llama-cpp-python again.")


def own(owner: object, free: Callable[..., Any], *handles: Any) -> Callable[[], Any]:
    """Frees them when their owner goes, or when the result is called. At exit, the newest first."""
    finalizer = weakref.finalize(owner, free, *handles)
    finalizer.atexit = FREES_AT_EXIT
    return finalizer


def close_at_exit(owner: Any) -> None:
    """Serves what frees itself, but perhaps never at exit."""
    if FREES_AT_EXIT:
        alive = weakref.ref(owner)
        atexit.register(lambda: (still := alive()) and still.close())


def llama_cpp_version() -> str:
    version = symbol("llama_version", ctypes.c_char_p)().decode()
    return f"{version}, in llama-cpp-python {llama_cpp.__version__}"


def rebuild_command() -> str:
    """Compiles llama-cpp-python on this machine, and leaves the other packages as they are."""
    package = f"llama-cpp-python=={llama_cpp.__version__}"
    return f"pip install --force-reinstall --no-deps --no-cache-dir {package}"


def library_fingerprint() -> str:
    """Identifies this build of llama.cpp's CPU code."""
    return fingerprint(sorted(Path(llama_cpp.llama_cpp._base_path).glob("*ggml-cpu*")))


def prepare() -> None:
    """Call before anything whose failure `last_error` should explain."""
    _initialise()
    _errors.clear()
    _windowed.clear()


def windowed_layers() -> frozenset[int]:
    """Only its log says which layers of the model just loaded have a sliding window."""
    return frozenset(_windowed)


def last_error() -> str:
    return _errors[0] if _errors else "it gave no reason"
