"""Compiles units of the kernel once, into the cache, and loads them.

The compiler runs in processes of its own, so that a later start never imports Numba.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

from llvmlite import binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from distill.kernel.kinds import KINDS, SWITCH
from distill.util.errors import DistillError
from distill.util.files import atomic, cache_home, digest
from distill.util.machine import cores
from distill.util.progress import note

_loaded: dict[tuple[str, str], Any] = {}  # by kind and unit. Each of these engines owns its code.
_loading = Lock()


@cache
def host_features() -> frozenset[str]:
    """Gives LLVM's names for what this CPU and its system can run."""
    if not llvm.get_process_triple().startswith("x86_64"):  # LLVM misses ARM's dot products.
        return frozenset(["dotprod"] if __cpu_features__.get("ASIMDDP") else [])
    return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)


def host_kinds() -> list[str]:
    return [name for name, kind in KINDS.items() if host_features().issuperset(kind.features)]


def build(kind: str, units: Iterable[str]) -> None:
    """Compiles those that the cache lacks, on all cores. A unit is written `module:variant`."""
    wanted = (unit for unit in dict.fromkeys(units) if (kind, unit) not in _loaded)
    missing = [unit for unit in wanted if not _path(kind, unit).exists()]
    if not missing:
        return
    note(f"Compiling {len(missing)} of the kernel's parts for this CPU, once.")
    count = min(cores(), len(missing))
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(partial(_compile, kind), (missing[n::count] for n in range(count))))
    except OSError as error:
        raise DistillError(str(error)) from None


def entry(kind: str, unit: str, name: str) -> int:
    """Gives the address of a C function, which stays valid until the process ends."""
    with _loading:
        if (kind, unit) not in _loaded:
            build(kind, [unit])
            _loaded[kind, unit] = _load(_path(kind, unit))
    return _loaded[kind, unit].get_function_address(name)


def folder() -> Path:
    """Its name changes with anything that the machine code depends on."""
    return cache_home() / "kernels" / _key()


@cache
def _key() -> str:
    sources = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return digest(sources, version("numba"), version("llvmlite"), llvm.get_process_triple())


def _path(kind: str, unit: str) -> Path:
    module, _, variant = unit.partition(":")
    if not module.startswith(__package__):  # The key does not cover a benchmark's own source.
        spec = find_spec(module)
        assert spec and spec.origin
        variant += digest(Path(spec.origin).read_text("utf-8"))
    return folder() / f"{kind}-{module.removeprefix(f'{__package__}.')}-{variant}.o"


def _compile(kind: str, units: list[str]) -> None:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment |= {SWITCH: kind, "NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", f"{__package__}.compiler"]
    with ExitStack() as stack:
        for unit in units:
            command += [unit, str(stack.enter_context(atomic(_path(kind, unit))))]
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise DistillError(cause or f"its compiler ended with {done.returncode}")


def _load(path: Path) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(path.read_bytes()))
    engine.finalize_object()
    return engine
