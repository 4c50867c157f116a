"""Compiles units of the kernel to object files. A unit is a module's `entries`, for a variant.

Usage: python -m distill.kernel.compiler MODULE:VARIANT OUT...
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from distill.kernel.kinds import KINDS
from distill.kernel.language import translate
from distill.kernel.vectors import KIND

_PROVIDED = "llvm.", "memcpy", "memmove", "memset"


def target_machine() -> Any:
    kind = KINDS[KIND]
    features = ",".join(f"+{name}" for name in kind.features)
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(kind.cpu, features, opt=3, reloc="pic", jit=True)


def optimised(unit: str, machine: Any) -> Any:
    name, _, variant = unit.partition(":")
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function, signature in import_module(name).entries(variant).items():
        module.link_in(_entry(function, signature))
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    for function in module.functions:  # One that could raise would need Python.
        if function.is_declaration and not function.name.startswith(_PROVIDED):
            raise ValueError(f"{unit} calls {function.name}")
    if "llvm.loop.unroll.full" in str(module):
        raise ValueError(f"{unit} has an unrolled loop whose count is no constant")
    return module


def _entry(function: Any, signature: Any) -> Any:
    """Gives a module that shows only a C function of that name."""
    result = translate(function, signature.args, signature.return_type, for_c=True)
    with global_compiler_lock:
        result.library.finalize()
    module = llvm.parse_assembly(result.library.get_llvm_str())
    for value in (*module.functions, *module.global_variables):
        if value.name == result.fndesc.llvm_cfunc_wrapper_name:
            value.name = function.__name__
        elif not value.is_declaration:
            value.linkage = "internal"
    return module


def main(*arguments: str) -> None:
    machine = target_machine()
    for unit, path in zip(arguments[::2], arguments[1::2], strict=True):
        Path(path).write_bytes(machine.emit_object(optimised(unit, machine)))


if __name__ == "__main__":
    main(*sys.argv[1:])
