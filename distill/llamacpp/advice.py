"""Says what would make models run faster on this machine."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import llama_cpp

from distill.kernel.building import host_features
from distill.llamacpp import kernel
from distill.llamacpp.bindings.library import rebuild_command
from distill.llamacpp.devices.gpus import has_accelerator, has_gpu, wheel_command

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def ways_to_go_faster() -> Iterator[str]:
    if not has_gpu():
        if shutil.which("nvidia-smi"):
            yield f"use the NVIDIA GPU: {wheel_command('cu124')}"
        elif (sys.platform, platform.machine()) == ("darwin", "arm64"):
            yield f"use the GPU: {wheel_command('metal')}"
        elif has_accelerator():
            yield f"use a llama.cpp without BLAS, which our kernel needs: {wheel_command('cpu')}"
    if (best := kernel.suitable()[:1]) and os.environ.get(kernel.SWITCH) not in (None, "", *best):
        yield f"unset ${kernel.SWITCH}"
    if "avx2" in host_features() and b"AVX2 = 1" not in llama_cpp.llama_print_system_info():
        yield (
            "this llama.cpp leaves AVX2 unused. For models in RAM, build it here: "
            + rebuild_command()
        )
    if kernel.in_use() and _HUGE_PAGES.exists() and "[never]" in _HUGE_PAGES.read_text():
        yield f"allow huge pages: write madvise to {_HUGE_PAGES}"
