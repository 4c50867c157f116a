"""Compiles our C files against the installed llama.cpp, once."""

import ctypes
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest, fingerprint

_PACKAGE = Path(llama_cpp.__file__).parent


def build(sources: Sequence[Path], *flags: str) -> ctypes.CDLL:
    """`sources` include the headers, so that a change to one is noticed."""
    flags = ("-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags)
    texts = [source.read_text() for source in sources]
    against = sorted([*_PACKAGE.parent.glob("include/ggml*.h"), *_PACKAGE.glob("lib/*ggml-base*")])
    key = digest(texts, flags, os.environ.get("CC"), llama_cpp.__version__, fingerprint(against))
    library = cache_home() / "kernels" / f"{key}.so"
    ggml = [
        f"-I{_PACKAGE.parent / 'include'}",
        f"-L{_PACKAGE / 'lib'}",
        "-lggml-base",
        "-lggml-cpu",
        "-lm",
    ]
    try:
        if not library.exists():
            compiler = shlex.split(os.environ.get("CC") or "cc")
            with atomic(library) as scratch:
                units = [str(source) for source in sources if source.suffix == ".c"]
                command = [*compiler, *flags, *units, *ggml, "-o", str(scratch)]
                subprocess.run(
                    command, capture_output=True, text=True, errors="replace", check=True
                )
        return ctypes.CDLL(str(library))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", "") or str(error)).strip().partition("\n")[0]
        raise DistillError(cause) from None
