"""The values of a kernel: vectors, pointers and structs. The active backend turns their use into code."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

if TYPE_CHECKING:
    from ..backends.lowering.emitter import Emitter

EMITTER: ContextVar[Emitter] = ContextVar("emitter")  # set by the backend while it compiles

READ_ONLY = "it writes to an array that is read-only"

Number: TypeAlias = "Vec | float"


def _operator(name: str, *, swapped: bool = False) -> Callable[[Vec, Any], Vec]:
    def apply(self: Vec, other: Any) -> Vec:
        left, right = (other, self) if swapped else (self, other)
        return EMITTER.get().binary(name, left, right)

    return apply


class Vec:
    """1, 2, 4, 8 or 16 lanes of one kind: "real", "index" or "mask".

    "real" is the type the launch computes in. A Python number takes the kind of the vector it
    meets, so a literal never brings float64 in, and one lane broadcasts against many. In an
    unrolled function a run-time integer is a one-lane index, whose `//` and `%` are unsigned.
    """

    def __init__(self, code: Any, kind: str, lanes: int, exact: tuple[Any, Any] | None = None) -> None:
        self.code, self.kind, self.lanes = code, kind, lanes
        self.exact = exact  # of a scalar: its Numba type and code, before it became a real or an index

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swapped=True)
    __mod__, __rmod__ = _operator("urem"), _operator("urem", swapped=True)
    __and__, __rand__ = _operator("and_"), _operator("and_", swapped=True)
    __or__, __ror__ = _operator("or_"), _operator("or_", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Vec:
        return self * -1

    def __getitem__(self, lane: int) -> Vec:
        if not isinstance(lane, int) or not 0 <= lane < self.lanes:
            raise TypeError(f"a lane must be a constant from 0 to {self.lanes - 1}")
        return EMITTER.get().shuffle(self, self, (lane,))

    def __bool__(self) -> bool:
        raise TypeError("this value is only known at run time: use where() or branch()")


class Pointer:
    """An address of `dtype` elements in "global", "local" or "private" memory.

    `pointer + n` moves it, and `pointer[n]` reads or writes one element. Floats of any width are
    converted to and from "real", integers to and from "index".
    """

    def __init__(
        self, code: Any, dtype: str, space: str, streaming: bool = False, writable: bool = True
    ) -> None:
        self.code, self.dtype, self.space = code, dtype, space
        self.streaming, self.writable = streaming, writable

    def __add__(self, elements: int) -> Pointer:
        return EMITTER.get().advance(self, elements)

    def __getitem__(self, at: int) -> Any:
        return EMITTER.get().load(self + at, 1)

    def __setitem__(self, at: int, value: Number) -> None:
        check_writable(self)
        EMITTER.get().store(self + at, value)


def check_writable(pointer: Pointer) -> None:
    if not pointer.writable:
        raise TypeError(READ_ONLY)


class Struct:
    """An object that kernels can hold. Its methods and properties run as unrolled functions do.

    It is built from its `parts`, which are run-time values, and then its `facts`, which are constants.
    On the host, a launch's argument has tensors and numbers for parts.
    """

    parts: ClassVar[tuple[str, ...]] = ()
    facts: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def rebuild(cls, parts: tuple[Any, ...], facts: tuple[Any, ...]) -> Any:
        struct = object.__new__(cls)
        vars(struct).update(zip((*cls.parts, *cls.facts), (*parts, *facts), strict=True))
        return struct

    def take_apart(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        fields = vars(self)
        return tuple([fields[name] for name in self.parts]), tuple([fields[name] for name in self.facts])

    @classmethod
    def common_facts(cls, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """For a variable that holds now one struct and now another, if it may."""
        return None
