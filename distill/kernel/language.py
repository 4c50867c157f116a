"""Adds three things to Numba: `inline` functions, `primitive` ones, and `unrolled` loops.

Numba only translates. LLVM optimises each entry once, whole, which is when a count that was passed
as an argument becomes a constant. This file uses Numba's internals, so its version is pinned.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, compiler_machinery, lowering, typed_passes
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, typeof_impl

Function = TypeVar("Function", bound=Callable[..., Any])

_ANY_ARGUMENTS = [(types.VarArg(types.Any),)]
_defined: dict[Any, Any] = {}
typeof_impl.register(FunctionType, lambda function, _: _defined.get(function))  # for one in a tuple
_codegen = codegen.AOTCPUCodegen("kernel")


def translate(function: Any, arguments: Any, result: Any = None, *, for_c: bool = False) -> Any:
    """Gives Numba's result, whose library holds LLVM's code and no machine code."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.forceinline = True
    flags.no_cfunc_wrapper = not for_c
    flags.error_model = "numpy"  # A division then raises nothing.
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _codegen.create_library(function.__name__)
    return compiler.compile_extra(
        *contexts, function, arguments, result, flags, {}, library, _Compiler
    )


def define(name: Any, signature_for: Any, lower: Any, patterns: Any = _ANY_ARGUMENTS) -> None:
    """Makes `name` callable in compiled code."""

    class Template(templates.AbstractTemplate):
        key = name

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature_for(*arguments)

    _defined[name] = types.Function(Template)
    templates.infer_global(name, _defined[name])
    for pattern in patterns:
        lower_builtin(name, *pattern)(lower)


def inline(function: Function) -> Function:
    """Compiled code may call this function, or pass it on. Its whole numbers are all int64."""
    translated = cache(lambda *kinds: translate(function, kinds))

    def signature_for(*kinds: Any) -> Any:
        plain = (types.int64 if isinstance(k, types.Integer) else types.unliteral(k) for k in kinds)
        return translated(*plain).signature

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        callee = translated(*signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, values)

    define(function, signature_for, lower)
    return function


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Defines a function by the LLVM that it emits, from a builder, a result type and arguments.

    `result` gives its Numba type from those of the arguments.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def signature_for(*kinds: Any) -> Any:
            kind = result(*(getattr(kind, "instance_type", kind) for kind in kinds))
            return kind and templates.signature(kind, *kinds)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, context.get_value_type(signature.return_type), *values)
            return context.get_dummy_value() if signature.return_type == types.void else value

        define(emit, signature_for, lower)
        return emit

    return decorate


@inline
def unrolled(count: int) -> range:
    """Gives a `range` whose loop is written out. The count must turn out to be a constant."""
    return range(count)


class _Lower(lowering.Lower):
    """Asks LLVM to unroll, on each jump back to the head of an `unrolled` loop."""

    def pre_lower(self) -> None:
        super().pre_lower()
        self._hints = {
            label: self._hint() for label, block in self.blocks.items() if self._unrolls(block)
        }

    def lower_block(self, block: Any) -> None:
        super().lower_block(block)
        enters = any(block.find_exprs("getiter"))
        for label in block.terminator.get_targets():
            if label in self._hints and not enters:
                jump = self.builder.block.terminator
                jump.set_metadata("llvm.loop", self._hints[label])
                self.builder.position_before(jump)  # LLVM would drop an empty block, and its hint.
                empty = ir.FunctionType(ir.VoidType(), [])
                self.builder.call(self.module.declare_intrinsic("llvm.sideeffect", (), empty), [])

    def _unrolls(self, block: Any) -> bool:
        source = self.func_ir.get_definition
        calls = [source(source(step.value).value) for step in block.find_exprs("iternext")]
        return any(getattr(source(call.func), "value", None) is unrolled for call in calls)

    def _hint(self) -> Any:
        request = self.module.add_metadata(["llvm.loop.unroll.full"])
        loop = ir.MDValue(self.module, [], str(len(self.module.metadata)))
        loop.operands = loop, request  # LLVM knows a loop by a node that names itself.
        return loop


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "lowering_with_unrolling"
    lowering_class = _Lower


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, title)
            for step, title in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]
