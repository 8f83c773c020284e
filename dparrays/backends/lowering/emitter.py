"""The primitives of `lang` for memory and work-groups, as LLVM instructions. Backends add what differs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from llvmlite import ir

from ...dtypes import INDEX_TYPES, itemsize
from ...language import MemoryScope, Number, Pointer, Vec
from ...language._hardware import CHUNK_BYTES
from ...language.complaints import Complaint
from .arithmetic import Arithmetic
from .atomics import Atomics
from .elements import Elements
from .target import ADDRESS_SPACES, I32, I64, STORAGE, Target, pointer_type, vector_type
from .typed import Typed


class Emitter(Arithmetic):
    """Writes one stretch of straight-line code with an llvmlite builder."""

    aligned_vectors: ClassVar[bool] = False
    has_masks: ClassVar[bool] = False
    sub_group_size: ClassVar[int]

    def __init__(self, context: Any, builder: Any, target: Target) -> None:
        super().__init__(context, builder, target)
        self.elements, self.atomics, self.typed = Elements(self), Atomics(self), Typed(self)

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

    def from_rank(self, given: Number, rank: Number) -> Vec:
        builder, source = self.builder, self.resize(self.convert(rank, "index", 1).code, I32)
        (value,), size = self.unify(given), self.sub_group_size
        if self.target.group_size % size:
            raise TypeError(
                f"a work-group of {self.target.group_size} items is not in whole sub-groups of {size}"
            )
        if self.target.public:
            source = builder.and_(source, I32(size - 1))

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

        lanes = [Vec(move(value[lane].code), value.kind, 1) for lane in range(value.lanes)]
        return self._like(self.join(lanes), given)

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

    def complain(self, complaint: Complaint, value: Number) -> None:
        """Writes a flag and the value, which the launcher reads. Any item's value will do."""
        address = self.builder.inttoptr(self.exactly(complaint.report)[1], I64.as_pointer(1))
        report = Pointer(address, "int64", "global")
        report[0], report[1] = 1, value

    def between_kinds(self, instruction: str, code: Any, target: Any) -> Any:
        """LLVM's conversion of this name, from floats to integers or back."""
        return getattr(self.builder, instruction)(code, target)

    def prefetch(self, pointer: Pointer) -> None:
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

    def commit_copies(self) -> None:
        """Needless while copies are made at once."""

    def await_copies(self, pending: int) -> None:
        """Likewise."""
