"""The primitives of `lang` that touch no memory, as LLVM instructions: numbers, vectors and branches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from ...dtypes import INTEGER_TYPES, PIXEL_TYPES, itemsize
from ...language import Divisor, Number, Vec, clamp, where
from .erfc import erfc
from .target import I32, I64, STORAGE, Target, vector_type

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def _is_uint64(value: Number) -> bool:
    return isinstance(value, Vec) and value.exact is not None and value.exact[0] is types.uint64


class Arithmetic(ABC):
    """The part of an `Emitter` that computes."""

    def __init__(self, context: Any, builder: Any, target: Target) -> None:
        self.context, self.builder, self.target = context, builder, target

    @abstractmethod
    def builtin(self, name: str, *arguments: Number) -> Vec: ...

    @abstractmethod
    def multiply_high(self, a: Any, b: Any) -> Any: ...

    def scalar(self, numba_type: Any, code: Any) -> Vec:
        """A Numba number as a mask, an index or a real. Until it is changed, it remembers what it was."""
        exact = numba_type, code
        if isinstance(numba_type, types.Boolean):
            return Vec(code, "mask", 1)
        if isinstance(numba_type, types.Integer):
            wide = code if numba_type.signed else self.builder.zext(code, I64)
            return Vec(self.resize(wide, self.element("index", 1)), "index", 1, exact)
        if isinstance(numba_type, types.Float):
            return Vec(self.recast(code, numba_type.name, self.target.real, 1), "real", 1, exact)
        return Vec(code, "complex", 1, exact)

    def exactly(self, value: Number) -> tuple[Any, Any]:
        """The Numba type and code of a scalar."""
        if isinstance(value, Vec) and value.exact:
            return value.exact
        (scalar,) = self.unify(value)
        if scalar.lanes > 1:
            raise TypeError(f"a vector of {scalar.lanes} lanes is no single element: use the array's `store`")
        if scalar.kind == "index":
            return types.int64, self.resize(scalar.code, I64)
        return (types.boolean if scalar.kind == "mask" else getattr(types, self.target.real)), scalar.code

    def fast_exp(self, value: Vec) -> Vec:
        return self.builtin("exp", value)

    def fast_erfc(self, value: Vec) -> Vec:
        return erfc(value) if self.target.real == "float32" else self.builtin("erfc", value)

    def fast_divide(self, a: Number, b: Number) -> Vec:
        return self.binary("div", a, b)

    def element(self, kind: str, lanes: int) -> Any:
        if kind == "index":
            return ir.IntType(self.target.index_bits if lanes == 1 else 32)
        return ir.IntType(1) if kind == "mask" else STORAGE.get(kind, STORAGE[self.target.real])

    def resize(self, code: Any, target: Any) -> Any:
        """An integer, sign-extended or cut to the width of `target`."""
        if code.type.width > target.width:
            return self.builder.trunc(code, target)
        return self.builder.sext(code, target)

    def convert(self, value: Number, kind: str, lanes: int) -> Vec:
        """`value` as a vector of this kind and width: from a number, an index or one lane."""
        element = self.element(kind, lanes)
        if not isinstance(value, Vec):
            scalar = ir.Constant(element, float(value) if kind == "real" else int(value))
            code = scalar if lanes == 1 else ir.Constant(vector_type(element, lanes), scalar)
            return Vec(code, kind, lanes)
        code = value.code
        if (value.kind, kind) == ("index", "real"):
            to_real = self.builder.uitofp if _is_uint64(value) else self.builder.sitofp
            code = to_real(code, vector_type(element, value.lanes))
        elif value.kind != kind or value.lanes not in (1, lanes):
            raise TypeError(f"cannot use {value.lanes} {value.kind} lanes as {lanes} {kind} lanes")
        if value.lanes == lanes:
            return Vec(code, kind, lanes)
        if kind == "index":
            code = self.resize(code, element)
        empty = ir.Constant(ir.VectorType(element, lanes), ir.Undefined)
        first = self.builder.insert_element(empty, code, I32(0))
        zeros = ir.Constant(ir.VectorType(I32, lanes), None)
        return Vec(self.builder.shuffle_vector(first, empty, zeros), kind, lanes)

    def unify(self, *values: Number, lanes: int = 1, kind: str = "mask") -> list[Vec]:
        """The values at their widest width and most general kind."""
        kinds = {kind}
        for value in values:
            if isinstance(value, Vec):
                kinds.add(value.kind)
                lanes = max(lanes, value.lanes)
            elif not isinstance(value, bool):
                kinds.add("real" if isinstance(value, float) else "index")
        kind = next(k for k in ("real", *INTEGER_TYPES, "index", "mask") if k in kinds)
        return [self.convert(value, kind, lanes) for value in values]

    def binary(self, name: str, left: Number, right: Number) -> Vec:
        a, b = self.unify(left, right, kind="real" if name == "div" else "mask")
        builder = self.builder
        if name in COMPARISONS:
            real_compare = builder.fcmp_unordered if name == "!=" else builder.fcmp_ordered
            is_unsigned = a.kind.startswith("uint") or (_is_uint64(left) and _is_uint64(right))
            whole_compare = builder.icmp_unsigned if is_unsigned else builder.icmp_signed
            compare = real_compare if a.kind == "real" else whole_compare
            return Vec(compare(name, a.code, b.code), "mask", a.lanes)
        instruction = getattr(builder, "f" + name if a.kind == "real" else name)
        if a.kind == "index" and _is_uint64(left) and _is_uint64(right):
            return self.scalar(types.uint64, instruction(a.code, b.code))
        exact = ["nsw"] if a.kind == "index" and name in ("add", "sub", "mul") else []
        return Vec(instruction(a.code, b.code, flags=exact), a.kind, a.lanes)

    def divide(self, index: Number, by: Divisor, narrow: bool = False) -> Vec:
        """`narrow` promises an index below 2**31."""
        if self.target.index_bits == 64 and not narrow:
            return self.binary("udiv", index, by.value)
        dividend, multiplier, shift = (
            self.resize(v.code, I32) for v in self.unify(index, by.multiplier, by.shift)
        )
        quotient = self.builder.lshr(
            self.builder.add(self.multiply_high(dividend, multiplier), dividend), shift
        )
        return Vec(self.builder.zext(quotient, self.element("index", 1)), "index", 1)

    def select(self, condition: Vec, yes: Number, no: Number) -> Vec:
        a, b = self.unify(yes, no, lanes=condition.lanes)
        mask = self.convert(condition, "mask", a.lanes)
        return self._like(Vec(self.builder.select(mask.code, a.code, b.code), a.kind, a.lanes), yes, no)

    def _like(self, result: Vec, *sources: Number) -> Vec:
        """A user's uint64 stays one: it is the only integer that an index cannot stand for."""
        is_unsigned = (result.kind, result.lanes) == ("index", 1) and any(map(_is_uint64, sources))
        return self.scalar(types.uint64, result.code) if is_unsigned else result

    def branch(self, condition: Vec, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        builder, results, blocks = self.builder, [], []
        with builder.if_else(condition.code) as arms:
            for arm, action in zip(arms, (then, otherwise), strict=True):
                with arm:
                    results.append(action())
                    blocks.append(builder.block)

        def merge(a: Any, b: Any) -> Any:
            if a is None:
                return None
            if isinstance(a, tuple):
                return tuple(merge(*pair) for pair in zip(a, b, strict=True))
            phi = builder.phi(a.code.type)
            phi.add_incoming(a.code, blocks[0])
            phi.add_incoming(b.code, blocks[1])
            return Vec(phi, a.kind, a.lanes)

        return merge(*results)

    def repeat(self, start: Number, stop: Number, step: Callable[[Any], None]) -> None:
        first, last, one = self.unify(start, stop, 1)
        loop = cgutils.for_range_slice(self.builder, first.code, last.code, one.code)
        with loop as (index, _):
            step(Vec(index, "index", 1))

    def shuffle(self, first: Vec, second: Vec, lanes: tuple[int, ...]) -> Vec:
        if first.lanes == 1:
            return self.join([(first, second)[lane] for lane in lanes])
        if len(lanes) == 1:
            source, lane = divmod(lanes[0], first.lanes)
            code = self.builder.extract_element((first, second)[source].code, I32(lane))
        else:
            picks = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
            code = self.builder.shuffle_vector(first.code, second.code, picks)
        return Vec(code, first.kind, len(lanes))

    def join(self, scalars: Sequence[Vec]) -> Vec:
        if len(scalars) == 1:
            return scalars[0]
        code = ir.Constant(ir.VectorType(scalars[0].code.type, len(scalars)), ir.Undefined)
        for lane, scalar in enumerate(scalars):
            code = self.builder.insert_element(code, scalar.code, I32(lane))
        return Vec(code, scalars[0].kind, len(scalars))

    def lane_numbers(self, lanes: int) -> Vec:
        if lanes == 1:
            return self.convert(0, "index", 1)
        return Vec(ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))), "index", lanes)

    def recast(self, code: Any, source: str, target: str, lanes: int) -> Any:
        """Between a real type and any other but an index's. Narrowing rounds to the nearest, or to even."""
        builder, kind, words = self.builder, vector_type(STORAGE[target], lanes), vector_type(I32, lanes)
        if source in PIXEL_TYPES:
            return (builder.uitofp if source.startswith("u") else builder.sitofp)(code, kind)
        if target in PIXEL_TYPES:
            value, levels = Vec(code, "real", lanes), 256.0 ** itemsize(target)
            low = -levels / 2 * target.startswith("int")
            whole = self.builtin("rint", clamp(where(value == value, value, 0.0), low, low + levels - 1))
            return builder.trunc(builder.fptosi(whole.code, words), kind)
        if "float32" not in (source, target) and source != target:  # no device has these as one instruction
            return self.recast(self.recast(code, source, "float32", lanes), "float32", target, lanes)
        if source == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(code, words), words(16)), kind)
        if target == "bfloat16":
            bits = builder.bitcast(code, words)
            nudge = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
            rounded = builder.lshr(builder.add(bits, nudge), words(16))
            is_nan = builder.fcmp_unordered("!=", code, code)
            return builder.trunc(builder.select(is_nan, words(0x7FC0), rounded), kind)
        return (builder.fpext if itemsize(target) > itemsize(source) else builder.fptrunc)(code, kind)
