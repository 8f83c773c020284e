"""`AtomicRef`'s operations. Where a device lacks one for floats, a loop exchanges their bits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from ...dtypes import itemsize
from ...language import Number, Pointer, Vec

if TYPE_CHECKING:
    from .emitter import Emitter


class Atomics:
    def __init__(self, emitter: Emitter) -> None:
        self.emitter, self.builder = emitter, emitter.builder

    def apply(self, operation: str, element: Pointer, allowed: Vec | None, *operands: Number) -> Any:
        """What the element was. "compare" takes two operands, and also gives whether they were exchanged."""
        builder, elements, dtype = self.builder, self.emitter.elements, element.dtype
        word = ir.IntType(8 * itemsize(dtype))
        address = builder.bitcast(element.code, word.as_pointer(element.code.type.addrspace))
        codes = [elements.to_stored(operand, dtype) for operand in operands]
        bits = elements.guarded(allowed, lambda: self._old_bits(operation, dtype, address, *codes))
        before = elements.from_stored(builder.bitcast(bits, element.code.type.pointee), dtype)
        if operation != "compare":
            return before
        return before, Vec(builder.icmp_unsigned("==", bits, builder.bitcast(codes[0], word)), "mask", 1)

    def _old_bits(self, operation: str, dtype: str, address: Any, *codes: Any) -> Any:
        emitter, builder, word = self.emitter, self.builder, address.type.pointee
        words = [builder.bitcast(code, word) for code in codes]
        if operation == "load":
            return emitter.read_atomically(address)
        if operation == "compare":
            return emitter.exchange_if(address, *words)
        if "float" not in dtype or operation == "xchg":
            unsigned = dtype.startswith("u") and operation in ("min", "max")
            return emitter.update("u" * unsigned + operation, address, *words)
        (operand,) = codes
        if operation == "sub":
            operation, operand = "add", builder.fsub(operand.type(-0.0), operand)
        if operation == "add" and (before := emitter.add_float(address, operand)) is not None:
            return builder.bitcast(before, word)
        return self._retry(operation, address, operand)

    def _retry(self, operation: str, address: Any, operand: Any) -> Any:
        builder, first = self.builder, self.emitter.read_atomically(address)
        start, again, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(again)
        builder.position_at_end(again)
        assumed = builder.phi(first.type)
        old = builder.bitcast(assumed, operand.type)
        if operation == "add":
            new = builder.fadd(old, operand)
        else:
            new = builder.select(
                builder.fcmp_ordered("<" if operation == "min" else ">", operand, old), operand, old
            )
        found = self.emitter.exchange_if(address, assumed, builder.bitcast(new, first.type))
        assumed.add_incoming(first, start)
        assumed.add_incoming(found, builder.block)
        builder.cbranch(builder.icmp_unsigned("==", found, assumed), done, again)
        builder.position_at_end(done)
        return found
