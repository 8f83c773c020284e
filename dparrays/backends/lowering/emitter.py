"""The primitives of `lang` as LLVM instructions. Backends subclass this for what differs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from ...dtypes import INDEX_TYPES, INTEGER_TYPES, PIXEL_TYPES, itemsize
from ...language import Divisor, MemoryScope, Number, Pointer, Vec, clamp, where
from ...language._hardware import CHUNK_BYTES
from ...planning.plan import Launch
from .atomics import Atomics
from .elements import Elements
from .erfc import erfc
from .typed import Typed

I32, I64 = ir.IntType(32), ir.IntType(64)
STORAGE = {
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "bfloat16": ir.IntType(16),
    "complex64": ir.LiteralStructType([ir.FloatType()] * 2),
    "complex128": ir.LiteralStructType([ir.DoubleType()] * 2),
    "bool": ir.IntType(8),
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
ADDRESS_SPACES = {"private": 0, "global": 1, "local": 3}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class Target(NamedTuple):
    """What "real" and "index" stand for in one kernel."""

    real: str
    index_bits: int
    cpu_only: bool = False  # whether the code may use what only the CPU driver knows
    public: bool = False  # a user's kernel: its vectors may lie anywhere, and the CPU driver may vectorise it
    checks_bounds: bool = False
    over_range: bool = False
    folded: bool = False  # whether each work-group that is started stands for several in turn

    @classmethod
    def of(cls, launch: Launch) -> Target:
        flags = launch.cpu_only, launch.public, launch.checks_bounds, launch.over_range
        return cls(launch.real, launch.index_bits, *flags, bool(launch.most_groups))


def vector_type(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def pointer_type(dtype: str, space: str) -> Any:
    # Kernel arguments may not point to half on every device, so halves are addressed as integers.
    element = ir.IntType(16) if dtype == "float16" else STORAGE[dtype]
    return element.as_pointer(ADDRESS_SPACES[space])


class Emitter(ABC):
    """Writes one stretch of straight-line code with an llvmlite builder."""

    aligned_vectors: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False
    sub_group_size: ClassVar[int]

    def __init__(self, context: Any, builder: Any, target: Target) -> None:
        self.context, self.builder, self.target = context, builder, target
        self.elements, self.atomics, self.typed = Elements(self), Atomics(self), Typed(self)

    @abstractmethod
    def builtin(self, name: str, *arguments: Number) -> Vec: ...

    @abstractmethod
    def multiply_high(self, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def read_id(self, name: str) -> Any:
        """The code of "local_id", "group_id", "group_size" or "groups"."""

    @abstractmethod
    def local_memory(self, size: int) -> Pointer: ...

    @abstractmethod
    def barrier(self, fences_global: bool) -> None: ...

    @abstractmethod
    def fence(self, scope: MemoryScope) -> None: ...

    @abstractmethod
    def shuffle_word(self, word: Any, rank: Any) -> Any:
        """The 32-bit word that the sub-group's item of this rank has."""

    @abstractmethod
    def read_atomically(self, address: Any) -> Any:
        """An integer, in no order with other accesses."""

    def read_masked(self, pointer: Pointer, mask: Vec) -> Any:
        raise NotImplementedError("it needs `has_masks`")

    def write_masked(self, code: Any, pointer: Pointer, mask: Vec) -> None:
        raise NotImplementedError("it needs `has_masks`")

    def load_masked(self, pointer: Pointer, mask: Vec) -> Vec:
        stored = self.read_masked(pointer, mask)
        return Vec(self.recast(stored, pointer.dtype, self.target.real, mask.lanes), "real", mask.lanes)

    def store_masked(self, pointer: Pointer, value: Vec, mask: Vec) -> None:
        self.write_masked(self.recast(value.code, self.target.real, pointer.dtype, mask.lanes), pointer, mask)

    def grid_barrier(self, counter: Pointer, arrivals: Number) -> None:
        raise NotImplementedError("it needs `cooperative_groups`")

    def load_fragments(self, row: Pointer, transposed: bool) -> tuple[Vec, ...]:
        raise NotImplementedError("it needs `tensor_cores`")

    def mma(self, dtype: str, a: Sequence[Vec], b: Sequence[Vec], total: Vec) -> Vec:
        raise NotImplementedError("it needs `tensor_cores`")

    def work_item(self, name: str) -> Vec:
        return Vec(self.resize(self.read_id(name), self.element("index", 1)), "index", 1)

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

    def from_rank(self, value: Vec, rank: Number) -> Vec:
        builder, source = self.builder, self.resize(self.convert(rank, "index", 1).code, I32)

        def move(code: Any) -> Any:
            if code.type in (I64, STORAGE["float64"]):
                bits = builder.bitcast(code, I64)
                low, high = (
                    builder.zext(move(builder.trunc(builder.lshr(bits, I64(n)), I32)), I64) for n in (0, 32)
                )
                return builder.bitcast(builder.or_(low, builder.shl(high, I64(32))), code.type)
            if value.kind == "mask":
                return builder.trunc(self.shuffle_word(builder.zext(code, I32), source), code.type)
            return builder.bitcast(self.shuffle_word(builder.bitcast(code, I32), source), code.type)

        return self.join([Vec(move(value[lane].code), value.kind, 1) for lane in range(value.lanes)])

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
            code = self.builder.sitofp(code, vector_type(element, value.lanes))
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
            whole_compare = builder.icmp_unsigned if a.kind.startswith("uint") else builder.icmp_signed
            compare = real_compare if a.kind == "real" else whole_compare
            return Vec(compare(name, a.code, b.code), "mask", a.lanes)
        instruction = getattr(builder, "f" + name if a.kind == "real" else name)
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
        return Vec(self.builder.select(mask.code, a.code, b.code), a.kind, a.lanes)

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

    def advance(self, pointer: Pointer, elements: Number) -> Pointer:
        step = self.resize(self.convert(elements, "index", 1).code, I64)
        code = self.builder.gep(pointer.code, [step])
        return Pointer(code, pointer.dtype, pointer.space, writable=pointer.writable)

    def access(self, pointer: Pointer, lanes: int) -> tuple[Any, int]:
        """`pointer` as the address of a vector, and the alignment that it is known to have."""
        stored = vector_type(STORAGE[pointer.dtype], lanes)
        address = self.builder.bitcast(pointer.code, stored.as_pointer(pointer.code.type.addrspace))
        size = itemsize(pointer.dtype)
        return address, min(16, size * lanes) if self.aligned_vectors and not self.target.public else size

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

    def load(self, pointer: Pointer, lanes: int) -> Vec:
        code = self.read(*self.access(pointer, lanes), pointer.streaming)
        if pointer.dtype in INDEX_TYPES:
            return Vec(self.resize(code, self.element("index", 1)), "index", 1)
        return Vec(self.recast(code, pointer.dtype, self.target.real, lanes), "real", lanes)

    def store(self, pointer: Pointer, value: Number) -> None:
        lanes = value.lanes if isinstance(value, Vec) else 1
        if pointer.dtype in INDEX_TYPES:
            code = self.resize(self.convert(value, "index", 1).code, STORAGE[pointer.dtype])
        else:
            code = self.recast(
                self.convert(value, "real", lanes).code, self.target.real, pointer.dtype, lanes
            )
        self.write(code, *self.access(pointer, lanes), pointer.streaming)

    def read(self, address: Any, alignment: int, streaming: bool) -> Any:
        return self.builder.load(address, align=alignment)

    def write(self, code: Any, address: Any, alignment: int, streaming: bool) -> None:
        self.builder.store(code, address, align=alignment)

    def update(self, operation: str, address: Any, operand: Any) -> Any:
        """An atomic change of an integer, in no order with other accesses. It gives the old value."""
        return self.builder.atomic_rmw(operation, address, operand, "monotonic")

    def exchange_if(self, address: Any, expected: Any, desired: Any) -> Any:
        """The same for replacing an integer that is as expected."""
        return self.builder.extract_value(self.builder.cmpxchg(address, expected, desired, "monotonic"), 0)

    def add_float(self, address: Any, operand: Any) -> Any | None:
        """The same for adding a float, or None if the device has no such instruction."""
        return None

    def count(self, operation: str, counter: Pointer, value: Number) -> Vec:
        operand = self.resize(self.convert(value, "index", 1).code, I32)
        if operation == "load":
            before = self.read_atomically(counter.code)
        else:
            self.fence(MemoryScope.DEVICE)
            before = self.update(operation, counter.code, operand)
        self.fence(MemoryScope.DEVICE)
        return Vec(self.resize(before, self.element("index", 1)), "index", 1)

    def prefetch(self, pointer: Pointer) -> None:  # noqa: B027
        """Only a CPU has use for it."""

    def private_array(self, size: int, dtype: str | None) -> Pointer:
        dtype = dtype or self.target.real
        kind = ir.ArrayType(STORAGE[dtype], size)
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(kind)
            if size <= 16:  # so that no lane of a vector is undefined
                self.builder.store(kind(None), slot)
        slot.align = 64
        return Pointer(self.builder.bitcast(slot, pointer_type(dtype, "private")), dtype, "private")

    def local_variable(self, size: int) -> Any:
        words = ir.ArrayType(I32, size // 4)
        variable = ir.GlobalVariable(self.builder.module, words, "local_memory", ADDRESS_SPACES["local"])
        variable.align = 128
        return variable

    def carve(self, memory: Pointer, start: int, dtype: str) -> Pointer:
        code = self.builder.bitcast(memory.code, pointer_type(dtype, memory.space))
        return self.advance(Pointer(code, dtype, memory.space), start // itemsize(dtype))

    def start_copy(self, target: Pointer, source: Pointer, wanted: Number) -> None:
        """At once, on devices without asynchronous copies."""
        chunk, builder = ir.VectorType(I32, CHUNK_BYTES // 4), self.builder
        ends = [builder.bitcast(p.code, chunk.as_pointer(p.code.type.addrspace)) for p in (target, source)]
        words = self.branch(
            self.convert(wanted, "mask", 1),
            lambda: Vec(builder.load(ends[1], align=CHUNK_BYTES), "index", chunk.count),
            lambda: self.convert(0, "index", chunk.count),
        )
        builder.store(words.code, ends[0], align=CHUNK_BYTES)

    def commit_copies(self) -> None:  # noqa: B027
        """Needless while copies are made at once."""

    def await_copies(self, pending: int) -> None:  # noqa: B027
        """Likewise."""
