"""Vectors of exact integers and truth values: conversions, loads and stores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from ...dtypes import itemsize
from ...language import Number, Pointer, Vec, fabs, where

if TYPE_CHECKING:
    from .emitter import Emitter


class Typed:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.builder = emitter, emitter.builder

    def _type(self, kind: str, lanes: int) -> Any:
        element = self.emitter.element(kind, lanes)
        return element if lanes == 1 else ir.VectorType(element, lanes)

    def cast(self, value: Vec, kind: str) -> Vec:
        if value.kind == kind:
            return value
        if value.kind == "index":  # an argument has all of its 64 bits, however narrow indices are
            code = self.emitter.exactly(value)[1] if value.lanes == 1 else value.code
            return self.cast(
                Vec(code, f"int{getattr(code.type, 'element', code.type).width}", value.lanes), kind
            )
        if kind == "mask":
            return value != 0
        if value.kind == "mask":
            return self.emitter.select(value, *(self.emitter.convert(n, kind, value.lanes) for n in (1, 0)))
        if value.kind == "real":
            return self.cast(self._truncated(value, kind), kind)
        builder, signed = self.builder, not value.kind.startswith("u")
        if kind == "real":
            return self._converted("sitofp" if signed else "uitofp", value, kind)
        if itemsize(kind) < itemsize(value.kind):
            convert = builder.trunc
        else:
            convert = builder.sext if signed else builder.zext
        return Vec(convert(value.code, self._type(kind, value.lanes)), kind, value.lanes)

    def _converted(self, instruction: str, value: Vec, kind: str) -> Vec:
        code = self.emitter.between_kinds(instruction, value.code, self._type(kind, value.lanes))
        return Vec(code, kind, value.lanes)

    def _truncated(self, value: Vec, kind: str) -> Vec:
        """As on x86: through int32 or int64, whose least value stands for NaN and for overflows."""
        wide = "int64" if kind in ("uint32", "int64", "uint64") else "int32"
        limit = 2 ** (8 * itemsize(wide) - 1)
        whole: Vec = where(fabs(value) < float(limit), self._converted("fptosi", value, wide), -limit)
        if kind == "uint64":
            large = self._converted("fptoui", value, wide)
            whole = where((value >= float(limit)) & (value < 2.0 * limit), large, whole)
        return whole

    def from_bits(self, bits: Number) -> Vec:
        width = ir.IntType(8 * itemsize(self.emitter.target.real))
        code = self.emitter.resize(self.emitter.exactly(bits)[1], width)
        return Vec(self.builder.bitcast(code, self._type("real", 1)), "real", 1)

    def reinterpreted(self, value: Vec, kind: str) -> Vec:
        old, new = (itemsize(self.emitter.target.real if k == "real" else k) for k in (value.kind, kind))
        lanes = value.lanes * old // new
        return Vec(self.builder.bitcast(value.code, self._type(kind, lanes)), kind, lanes)

    def load(self, pointer: Pointer, lanes: int, mask: Vec | None = None) -> Vec:
        emitter = self.emitter
        code = (
            emitter.read(*emitter.access(pointer, lanes), False)
            if mask is None
            else emitter.read_masked(pointer, mask)
        )
        return Vec(code, "uint8", lanes) != 0 if pointer.dtype == "bool" else Vec(code, pointer.dtype, lanes)

    def store(self, pointer: Pointer, value: Vec, mask: Vec | None = None) -> None:
        code = self.cast(value, "uint8").code if pointer.dtype == "bool" else value.code
        if mask is None:
            self.emitter.write(code, *self.emitter.access(pointer, value.lanes), False)
        else:
            self.emitter.write_masked(code, pointer, mask)
