"""Changes to one element that no other work item can come between."""

from __future__ import annotations

from typing import Any

from .arrays import Array
from .control import when
from .functions import unrolled
from .orders import AddressSpace, MemoryOrder, MemoryScope
from .values import EMITTER, Struct, Vec, check_writable

_TYPES = ("int32", "int64", "uint32", "uint64", "float32", "float64")


@unrolled
def atomic_fence(memory_order: MemoryOrder, memory_scope: MemoryScope) -> None:
    """Items within the scope see this item's earlier accesses before its later ones."""
    if not isinstance(memory_order, int) or memory_order != MemoryOrder.RELAXED:
        EMITTER.get().fence(
            MemoryScope(memory_scope) if isinstance(memory_scope, int) else MemoryScope.SYSTEM
        )


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Vec) and value.kind not in ("index", "mask"))


class AtomicRef(Struct):
    """Inside a kernel: element `index` of the array `ref`, which holds 32-bit or 64-bit integers or floats.

    Each `fetch_` method and `exchange` return what the element was. `address_space` follows from the array.
    """

    parts, facts = ("_element", "_allowed"), ("_order", "_scope")

    def __init__(
        self,
        ref: Array,
        index: Any,
        memory_order: MemoryOrder = MemoryOrder.RELAXED,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
        address_space: AddressSpace | None = None,
    ) -> None:
        if not isinstance(ref, Array):
            raise TypeError("an AtomicRef is made inside a kernel, from an array and an index")
        if ref.data.dtype not in _TYPES:
            raise TypeError(f"an AtomicRef needs one of {', '.join(_TYPES)}, not {ref.data.dtype}")
        if ref.data.space == "private":
            raise TypeError("an AtomicRef is for memory that items share, not for a PrivateArray")
        if not isinstance(memory_order, int) or not isinstance(memory_scope, int):
            raise TypeError("the memory_order and memory_scope of an AtomicRef must be constants")
        if address_space not in (None, AddressSpace.GENERIC, AddressSpace[ref.data.space.upper()]):
            raise TypeError(f"this array is in {ref.data.space} memory, which is not the address_space given")
        self._element, allowed = ref.locate(index)
        self._allowed = True if allowed is None else allowed
        self._order, self._scope = MemoryOrder(memory_order), MemoryScope(memory_scope)

    def _apply(self, operation: str, *operands: Any) -> Any:
        if operation != "load":
            check_writable(self._element)
        if operation in ("and", "or", "xor") and "float" in self._element.dtype:
            raise TypeError(f"fetch_{operation} needs integers, not {self._element.dtype}")
        if "int" in self._element.dtype and any(map(_is_real, operands)):
            raise TypeError(f"an AtomicRef of {self._element.dtype} takes integers, not floats")
        emitter = EMITTER.get()
        allowed = emitter.convert(self._allowed, "mask", 1) if emitter.target.checks_bounds else None
        atomic_fence(self._order, self._scope)
        result = emitter.atomics.apply(operation, self._element, allowed, *operands)
        atomic_fence(self._order, self._scope)
        return result

    def fetch_add(self, val: Any) -> Any:
        """Add `val`. A sum of floats depends on the order in which the items arrive."""
        return self._apply("add", val)

    def fetch_sub(self, val: Any) -> Any:
        """Subtract `val`."""
        return self._apply("sub", val)

    def fetch_min(self, val: Any) -> Any:
        """Keep the smaller of the element and `val`."""
        return self._apply("min", val)

    def fetch_max(self, val: Any) -> Any:
        """Keep the larger of the element and `val`."""
        return self._apply("max", val)

    def fetch_and(self, val: int) -> Any:
        """Keep the bits that are also set in `val`."""
        return self._apply("and", val)

    def fetch_or(self, val: int) -> Any:
        """Set the bits of `val`."""
        return self._apply("or", val)

    def fetch_xor(self, val: int) -> Any:
        """Flip the bits of `val`."""
        return self._apply("xor", val)

    def load(self) -> Any:
        """The element."""
        return self._apply("load")

    def store(self, val: Any) -> None:
        """Replace the element."""
        self._apply("xchg", val)

    def exchange(self, val: Any) -> Any:
        """Replace the element, and return what it was."""
        return self._apply("xchg", val)

    def compare_exchange(self, expected_ref: Array, desired: Any, expected_idx: Any = 0) -> bool:
        """Store `desired` if the element has the bits of `expected_ref[expected_idx]`, and say if it had.

        If not, that entry of `expected_ref` receives the element.
        """
        before, exchanged = self._apply("compare", expected_ref[expected_idx], desired)
        when(exchanged ^ True, lambda: expected_ref.__setitem__(expected_idx, before))
        return exchanged  # type: ignore[no-any-return]
