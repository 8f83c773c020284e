"""`print` in a kernel, through OpenCL's `printf`."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types

_CONSTANT_SPACE = 2

registry = imputils.Registry()


@registry.lower(print, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _print(context: Any, builder: Any, signature: Any, codes: Any) -> Any:
    words, numbers = [], []
    for kind, code in zip(signature.args, codes, strict=True):
        if isinstance(kind, types.Literal):
            words.append(str(kind.literal_value).replace("%", "%%"))
        elif isinstance(kind, types.Float):
            words.append("%f")
            numbers.append(code)
        elif isinstance(kind, (types.Integer, types.Boolean)):
            words.append("%lu" if kind == types.uint64 else "%ld")
            numbers.append(context.cast(builder, code, kind, types.int64))
        else:
            raise TypeError(f"a kernel can print text, integers and floats, not {kind}")
    text = cgutils.make_bytearray(" ".join(words).encode() + b"\n\0")
    variable = cgutils.add_global_variable(builder.module, text.type, "text", _CONSTANT_SPACE)
    variable.linkage, variable.global_constant, variable.initializer = "internal", True, text
    first = builder.gep(variable, [ir.IntType(32)(0)] * 2)
    printf = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.IntType(32), [first.type], var_arg=True), "printf"
    )
    printf.calling_convention = "spir_func"
    builder.call(printf, [first, *numbers], cconv="spir_func")
    return context.get_dummy_value()
