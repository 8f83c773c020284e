"""Python to SPIR-V with `numba_dpex.kernel`. Imported only when the cache lacks a kernel."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from llvmlite import ir
from numba.core import types

from ...plan import Launch
from ..cache import Binary
from ..lowering.bridge import Bridge
from ..lowering.emitter import ADDRESS_SPACES, I32, I64, Target
from ..lowering.types import argument_type
from . import dpex
from .cpu_intrinsics import CpuEmitter, restore_names
from .emitter import SpirvEmitter

_ENTRY = "dparrays_kernel"

_dpex = dpex.load()
_target = importlib.import_module("numba_dpex.core.descriptor").dpex_kernel_target
_item = importlib.import_module("numba_dpex.core.types.kernel_api.index_space_ids").NdItemType(1)


def _emitter(builder: Any, target: Target) -> SpirvEmitter:
    return (CpuEmitter if target.cpu_only else SpirvEmitter)(builder, target)


_bridge = Bridge(_target, _emitter, _dpex.device_func)


def _add_entry(body: Any, in_block: bool) -> None:
    """Makes the wrapper that numba-dpex wrote a plain function, and adds the entry point that calls it."""
    body.calling_convention = "spir_func"
    body.attributes.add("alwaysinline")
    kinds = [I64.as_pointer(ADDRESS_SPACES["global"])] if in_block else body.ftype.args
    entry = ir.Function(body.module, ir.FunctionType(ir.VoidType(), kinds), _ENTRY)
    entry.calling_convention = "spir_kernel"
    # The CPU driver's own vectoriser crashes on large explicit-vector kernels; this hint stops it.
    hint = ir.Constant(ir.VectorType(ir.FloatType(), 8), ir.Undefined)
    entry.set_metadata("vec_type_hint", body.module.add_metadata([hint, I32(0)]))
    builder, arguments = ir.IRBuilder(entry.append_basic_block()), entry.args
    if in_block:
        words = (builder.load(builder.gep(entry.args[0], [I64(i)])) for i in range(len(body.args)))
        arguments = [
            w if a.type == I64 else builder.inttoptr(w, a.type) for w, a in zip(words, body.args, strict=True)
        ]
    builder.call(body, arguments, cconv="spir_func")
    builder.ret_void()


def compile_kernel(launch: Launch, in_block: bool) -> Binary:
    """`in_block` is for CPUs: the kernel's one argument points to all of its real ones, as 64-bit words."""
    context, _bridge.target = _target.target_context, Target(launch.real, launch.index_bits, in_block)

    def prepare(function: Any, argument_types: Any) -> Any:
        type(context).prepare_spir_kernel(context, function, argument_types).linkage = "internal"
        return function.module.get_function(_ENTRY)

    context.prepare_spir_kernel = prepare
    context._finalize_kernel_wrapper_module = functools.partial(_add_entry, in_block=in_block)
    signature = types.void(_item, *map(argument_type, (*launch.arguments, launch.sizes)))
    compiled = _dpex.kernel(_bridge.translate(launch.kernel)).get_compile_result(signature)
    return Binary(_ENTRY, restore_names(compiled.kernel_device_ir_module.kernel_bitcode))
