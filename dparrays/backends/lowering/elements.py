"""Single elements of any type, read and written as Numba's own numbers, and the report of a bad index."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba.core import cgutils, types

from ...dtypes import HALF_TYPES, itemsize
from ...language import Number, Pointer, Vec, when
from ...language.values import check_writable
from .target import I64

if TYPE_CHECKING:
    from .emitter import Emitter

_REPORT = "dparrays_report"


class Elements:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.builder = emitter, emitter.builder

    def _numba_type(self, dtype: str) -> Any:
        if self.emitter.target.real == "float32" and dtype in ("float64", "complex128"):
            raise TypeError(f"a float32 kernel cannot use {dtype}")
        return getattr(types, {"bool": "boolean"}.get(dtype, "float32" if dtype in HALF_TYPES else dtype))

    def from_stored(self, code: Any, dtype: str) -> Vec:
        if dtype in HALF_TYPES:
            code = self.emitter.recast(code, dtype, "float32", 1)
        elif dtype == "bool":
            code = self.builder.icmp_unsigned("!=", code, code.type(0))
        return self.emitter.scalar(self._numba_type(dtype), code)

    def to_stored(self, value: Number, dtype: str) -> Any:
        if not isinstance(value, (Vec, int, float)):
            raise TypeError(f"an element must be a number, not {type(value).__name__}")
        (given, code), wanted = self.emitter.exactly(value), self._numba_type(dtype)
        if isinstance(given, types.Complex) and not isinstance(wanted, types.Complex):
            raise TypeError(f"an array of {dtype} cannot hold a complex number")
        if dtype == "bool" and isinstance(given, (types.Integer, types.Float)):
            differs = (
                self.builder.icmp_signed if isinstance(given, types.Integer) else self.builder.fcmp_unordered
            )
            given, code = wanted, differs("!=", code, code.type(0))
        code = self.emitter.context.cast(self.builder, code, given, wanted)
        if dtype in HALF_TYPES:
            return self.emitter.recast(code, "float32", dtype, 1)
        return self.builder.zext(code, ir.IntType(8)) if dtype == "bool" else code

    def guarded(self, allowed: Vec | None, access: Callable[[], Any]) -> Any:
        """The code that `access` gives, or zero without running it where it is not allowed."""
        if allowed is None:
            return access()
        start = self.builder.block
        with self.builder.if_then(allowed.code):
            code, end = access(), self.builder.block
        result = self.builder.phi(code.type)
        result.add_incoming(code, end)
        result.add_incoming(code.type(None), start)
        return result

    def _access(self, pointer: Pointer) -> tuple[Any, int]:
        return self.emitter.access(pointer, 1)[0], itemsize(pointer.dtype) >> ("complex" in pointer.dtype)

    def load(self, pointer: Pointer, allowed: Vec | None) -> Vec:
        code = self.guarded(allowed, lambda: self.emitter.read(*self._access(pointer), False))
        return self.from_stored(code, pointer.dtype)

    def store(self, value: Number, pointer: Pointer, allowed: Vec | None) -> None:
        check_writable(pointer)
        code = self.to_stored(value, pointer.dtype)
        when(
            True if allowed is None else allowed,
            lambda: self.emitter.write(code, *self._access(pointer), False),
        )

    def local_word(self, name: str) -> Any:
        """An int64 in local memory, where any helper finds it without being told."""
        module = self.builder.module
        if name not in module.globals:
            slot = cgutils.add_global_variable(module, I64, name, addrspace=3)
            slot.linkage, slot.initializer = "linkonce_odr", I64(ir.Undefined)
        return module.globals[name]

    def begin_report(self, report: Pointer) -> None:
        self.builder.store(self.builder.ptrtoint(report.code, I64), self.local_word(_REPORT))

    def report_index(self, index: Number, size: Number) -> None:
        """The first to fail writes three int64: a flag, its index, and the size of the axis."""
        address = self.builder.inttoptr(self.builder.load(self.local_word(_REPORT)), I64.as_pointer(1))
        report, before = Pointer(address, "int64", "global"), self.emitter.update("xchg", address, I64(1))
        with self.builder.if_then(self.builder.icmp_signed("==", before, I64(0))):
            report[1], report[2] = index, size
