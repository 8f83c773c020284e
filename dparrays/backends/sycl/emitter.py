"""The primitives of `lang` that are particular to SPIR-V."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ...language import MemoryScope, Number, Pointer, Vec, clamp, fma
from ..lowering.emitter import Emitter
from ..lowering.target import I32, I64, vector_type

SUB_GROUP_SIZE = 16  # the one that every Intel GPU offers, and the CPU driver too

# SPIR-V's scopes, its orders of memory accesses, and the kinds of memory that they apply to.
_DEVICE, _WORK_GROUP = I32(1), I32(2)
_RELAXED, _SEQUENTIAL, _LOCAL, _GLOBAL = 0, 0x10, 0x100, 0x200
_IDS = {
    "local_id": "LocalInvocationId",
    "group_id": "WorkgroupId",
    "group_size": "WorkgroupSize",
    "groups": "NumWorkgroups",
}
_FOLDED_IDS = "group_id", "groups"
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that its product with an exponent is exact
# From the first power on: the least relative error, 9e-8, for exp on half of ln 2 either side of zero.
_EXP_SERIES = (0.9999997068, 0.4999914886, 0.1666763695, 0.04189802141, 0.008290298867)


def call_function(builder: Any, symbol: str, result: Any, codes: list[Any]) -> Any:
    signature = ir.FunctionType(result, [code.type for code in codes])
    function = cgutils.get_or_insert_function(builder.module, signature, symbol)
    function.calling_convention = "spir_func"
    return builder.call(function, codes, cconv="spir_func")


def call_spir(builder: Any, name: str, mangled_types: str, result: Any, codes: list[Any]) -> Any:
    """Call an OpenCL or SPIR-V built-in."""
    return call_function(builder, f"_Z{len(name)}{name}{mangled_types}", result, codes)


class SpirvEmitter(Emitter):
    sub_group_size = SUB_GROUP_SIZE

    def builtin(self, name: str, *arguments: Number) -> Vec:
        values = self.unify(*arguments, kind="real")
        lanes, letter = values[0].lanes, "f" if self.target.real == "float32" else "d"
        mangled = letter * len(values) if lanes == 1 else f"Dv{lanes}_{letter}" + "S_" * (len(values) - 1)
        codes = [value.code for value in values]
        return Vec(call_spir(self.builder, name, mangled, codes[0].type, codes), "real", lanes)

    def fast_exp(self, value: Vec) -> Vec:
        # Inline, since a call to the driver's exp spills every register, and native_exp is
        # too coarse. The limits are where the exponent's bits become those of zero and infinity.
        if self.target.real != "float32":
            return super().fast_exp(value)
        value = clamp(value, -88.0, 89.0)
        rounded = fma(value, 1 / math.log(2), _ROUNDER)
        exponent = rounded - _ROUNDER
        rest = fma(exponent, _LN2_HIGH - math.log(2), fma(exponent, -_LN2_HIGH, value))
        # In pairs, since the time goes on waiting for results, not on the number of operations.
        square, (a, b, c, d, e) = rest * rest, _EXP_SERIES
        series = fma(fma(fma(rest, e, d), square, fma(rest, c, b)), square, fma(rest, a, 1.0))
        builder, integers = self.builder, vector_type(I32, value.lanes)
        bits = builder.shl(builder.bitcast(rounded.code, integers), ir.Constant(integers, 23))
        return Vec(builder.bitcast(bits, value.code.type), "real", value.lanes) * series

    def multiply_high(self, a: Any, b: Any) -> Any:
        # Not OpenCL's mul_hi, whose result the CPU driver takes to differ between items, so that it gathers.
        builder = self.builder
        return builder.trunc(
            builder.lshr(builder.mul(builder.zext(a, I64), builder.zext(b, I64)), I64(32)), I32
        )

    def local_memory(self, size: int) -> Pointer:
        variable = self.local_variable(size)
        variable.linkage, variable.initializer = "internal", ir.Constant(variable.value_type, ir.Undefined)
        return self.carve(Pointer(variable, "", "local"), 0, self.target.real)

    def read_id(self, name: str) -> Any:
        if self.target.folded and name in _FOLDED_IDS:
            code = self.builder.load(self.elements.local_word(name))
        else:
            code = self._device_id(name)
        # Lets LLVM drop the test for a negative index, which would hide adjacent accesses from the driver.
        code.set_metadata("range", self.builder.module.add_metadata([I64(0), I64(1 << 31)]))
        return code

    def _device_id(self, name: str) -> Any:
        call = call_spir(self.builder, f"__spirv_BuiltIn{_IDS[name]}", "i", I64, [I32(0)])
        for attribute in ("readnone", "nounwind"):
            call.callee.attributes.add(attribute)
        return call

    def for_each_group(self, groups: Any, run: Callable[[], None]) -> None:
        """`run` as each of the consecutive work-groups that this one stands for."""
        builder, me, started = self.builder, self._device_id("group_id"), self._device_id("groups")
        first, stop = (builder.udiv(builder.mul(groups, builder.add(me, I64(n))), started) for n in (0, 1))
        with cgutils.for_range_slice(builder, first, stop, I64(1)) as (group, _):
            for name, value in zip(_FOLDED_IDS, (group, groups), strict=True):
                self.builder.store(value, self.elements.local_word(name))
            run()
            self.barrier(False)

    def _together(self, call: Any) -> Any:
        for function in (
            call.callee,
            self.builder.function,
        ):  # or LLVM may copy it into both arms of a branch
            function.attributes.add("convergent")
        return call

    def barrier(self, fences_global: bool) -> None:
        codes = [_WORK_GROUP, _WORK_GROUP, I32(_SEQUENTIAL | _LOCAL | _GLOBAL * fences_global)]
        self._together(call_spir(self.builder, "__spirv_ControlBarrier", "jjj", ir.VoidType(), codes))

    def fence(self, scope: MemoryScope) -> None:
        codes = [
            _DEVICE if scope > MemoryScope.WORK_GROUP else _WORK_GROUP,
            I32(_SEQUENTIAL | _LOCAL | _GLOBAL),
        ]
        call_spir(self.builder, "__spirv_MemoryBarrier", "jj", ir.VoidType(), codes)

    def shuffle_word(self, word: Any, rank: Any) -> Any:
        return self._together(call_spir(self.builder, "sub_group_shuffle", "jj", I32, [word, rank]))

    def read_atomically(self, address: Any) -> Any:
        # LLVM's back end turns its own atomic load into a plain one, which a waiting loop would not repeat.
        kind = address.type.pointee
        mangled = f"PU3AS{address.type.addrspace}{'i' if kind == I32 else 'l'}ii"
        return call_spir(self.builder, "__spirv_AtomicLoad", mangled, kind, [address, _DEVICE, I32(_RELAXED)])
