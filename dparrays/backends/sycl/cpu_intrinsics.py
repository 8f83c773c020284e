"""Masked access, prefetching and optional fusing for `cpu` kernels, which SPIR-V cannot express.

The CPU driver turns SPIR-V back into LLVM, where an imported function with an intrinsic's name is that
intrinsic. Our own LLVM would take them for intrinsics too, so they pass through it in capitals.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ...dtypes import itemsize
from ...language import Number, Pointer, Vec
from ..lowering.target import I32, I64, STORAGE
from .emitter import SpirvEmitter, call_function

_DISGUISE = "LLVM."
_MOVED_AS = {1: "i8", 2: "i16", 4: "f32", 8: "f64"}
_FOR_READING, _KEEP_CLOSEST, _DATA_CACHE = I32(0), I32(3), I32(1)


def restore_names(code: bytes) -> bytes:
    for name in (_DISGUISE + "masked.", _DISGUISE + "prefetch.", _DISGUISE + "vp."):
        code = code.replace(name.encode(), name.lower().encode())
    return code


class CpuEmitter(SpirvEmitter):
    has_masks = True

    def convert(self, value: Number, kind: str, lanes: int) -> Vec:
        """The driver converts a 64-bit integer by a call, which spills every register. Halves need none."""
        if not (isinstance(value, Vec) and kind == "real" and value.code.type == I64):
            return super().convert(value, kind, lanes)
        builder, double = self.builder, STORAGE["float64"]
        halves = builder.ashr(value.code, I64(31)), builder.and_(value.code, I64(2**31 - 1))
        high, low = (builder.sitofp(builder.trunc(half, I32), double) for half in halves)
        whole = builder.fadd(builder.fmul(high, double(2.0**31)), low)
        return super().convert(Vec(self.recast(whole, "float64", self.target.real, 1), kind, 1), kind, lanes)

    def between_kinds(self, instruction: str, code: Any, target: Any) -> Any:
        """Vectors of 64-bit integers take a call too, unless the instruction has its predicated form."""
        if not isinstance(target, ir.VectorType) or I64 not in (target.element, code.type.element):
            return super().between_kinds(instruction, code, target)
        lanes, every = (
            target.count,
            ir.Constant(ir.VectorType(ir.IntType(1), target.count), [1] * target.count),
        )
        kinds = (f"v{lanes}{vector.element.intrinsic_name}" for vector in (target, code.type))
        name = f"{_DISGUISE}vp.{instruction}.{'.'.join(kinds)}"
        call = call_function(self.builder, name, target, [code, every, I32(lanes)])
        for attribute in ("readnone", "nounwind"):
            call.callee.attributes.add(attribute)
        return call

    def _masked(self, pointer: Pointer, lanes: int) -> tuple[Any, str]:
        """The address of a vector of a type that needs no extension, and the intrinsic's suffix for it."""
        size, space = itemsize(pointer.dtype), pointer.code.type.addrspace
        element = STORAGE[f"float{8 * size}"] if size > 2 else ir.IntType(8 * size)
        address = self.builder.bitcast(pointer.code, ir.VectorType(element, lanes).as_pointer(space))
        return address, f"v{lanes}{_MOVED_AS[size]}.p{space}"

    def read_masked(self, pointer: Pointer, mask: Vec) -> Any:
        address, suffix = self._masked(pointer, mask.lanes)
        moved = address.type.pointee
        codes = [address, I32(1), mask.code, ir.Constant(moved, None)]
        call = call_function(self.builder, f"{_DISGUISE}masked.load.{suffix}", moved, codes)
        for attribute in ("readonly", "nounwind"):  # so that an unused load is dropped
            call.callee.attributes.add(attribute)
        return self.builder.bitcast(call, ir.VectorType(STORAGE[pointer.dtype], mask.lanes))

    def write_masked(self, code: Any, pointer: Pointer, mask: Vec) -> None:
        address, suffix = self._masked(pointer, mask.lanes)
        codes = [self.builder.bitcast(code, address.type.pointee), address, I32(1), mask.code]
        call_function(self.builder, f"{_DISGUISE}masked.store.{suffix}", ir.VoidType(), codes)

    def prefetch(self, pointer: Pointer) -> None:
        space = pointer.code.type.addrspace
        address = self.builder.bitcast(pointer.code, ir.IntType(8).as_pointer(space))
        codes = [address, _FOR_READING, _KEEP_CLOSEST, _DATA_CACHE]
        call_function(self.builder, f"{_DISGUISE}prefetch.p{space}", ir.VoidType(), codes)
