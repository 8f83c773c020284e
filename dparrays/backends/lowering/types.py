"""Numba's types for the values of `lang`, and the crossing between Numba and unrolled code."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models

from ...language import Pointer, Vec
from ...language.values import Struct
from ...layout import Tensor
from .emitter import Emitter
from .target import pointer_type, vector_type
from .variables import Builder


class VecType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, lanes: int, element: Any) -> None:
        self.kind, self.lanes, self.code_type = kind, lanes, vector_type(element, lanes)
        super().__init__(f"Vec_{kind}_{lanes}x{element}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: str, space: str = "global", writable: bool = True) -> None:
        self.storage, self.space, self.writable = dtype, space, writable
        self.code_type = pointer_type(dtype, space)
        super().__init__(f"Pointer_{space}_{dtype}{'' if writable else '_readonly'}")


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: type[Struct], members: tuple[Any, ...], facts: tuple[Any, ...]) -> None:
        self.kind, self.members, self.facts = kind, members, facts
        pointers = [f"({member.storage})" for member in members if isinstance(member, PointerType)]
        super().__init__("".join([kind.__name__, *pointers]))

    @property
    def key(self) -> object:
        return self.kind, self.members, self.facts

    def unify(self, _context: Any, other: Any) -> StructType | None:
        if not isinstance(other, StructType) or (self.kind, self.members) != (other.kind, other.members):
            return None
        facts = self.kind.common_facts(self.facts, other.facts)
        return None if facts is None else StructType(self.kind, self.members, facts)


class ConstantType(types.Dummy):  # type: ignore[misc]
    """A named tuple, a module or an enumeration, which unrolled functions receive as the object it is."""

    def __init__(self, value: object) -> None:
        self.literal_value, self.text = value, repr(value)
        super().__init__(getattr(value, "__name__", type(value).__name__))

    @property
    def key(self) -> object:
        value = self.literal_value
        return (type(value), self.text) if isinstance(value, tuple) else value


class OperandType(types.Type):  # type: ignore[misc]
    """A number on its way into an operation to which `promotion` gives a meaning of our own."""

    def __init__(self, number: Any) -> None:
        self.number = number
        super().__init__(f"Operand({number})")


class Typed:
    """Stands in compiled code for something of this Numba type."""

    def __init__(self, numba_type: Any) -> None:
        self._numba_type_ = numba_type


class RegisterModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: VecType | PointerType) -> None:
        super().__init__(manager, numba_type, numba_type.code_type)


class StructModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: StructType) -> None:
        super().__init__(manager, numba_type, [(f"part{i}", t) for i, t in enumerate(numba_type.members)])


MODELS = {
    VecType: RegisterModel,
    PointerType: RegisterModel,
    StructType: StructModel,
    ConstantType: models.OpaqueModel,
    OperandType: lambda manager, kind: manager.lookup(types.unliteral(kind.number)),
}


def _compound_type(like: Any, members: list[Any]) -> Any:
    if isinstance(like, Struct):
        return StructType(type(like), tuple(members), like.take_apart()[1])
    return types.BaseTuple.from_types(members, type(like) if hasattr(like, "_fields") else None)


def members_of(value: tuple[Any, ...] | Struct) -> tuple[Any, ...]:
    return value.take_apart()[0] if isinstance(value, Struct) else value


def argument_type(argument: Any, real: str) -> Any:
    """The type of a kernel's argument: a tensor, a number, or tuples and structs of them."""
    if isinstance(argument, (tuple, Struct)):
        return _compound_type(argument, [argument_type(member, real) for member in members_of(argument)])
    if isinstance(argument, Tensor):
        return PointerType(argument.dtype)
    return getattr(types, real) if isinstance(argument, float) else types.int64


def from_numba(emitter: Emitter, numba_type: Any, code: Any) -> Any:
    """What an unrolled function sees of a Numba value. Literals stay Python constants."""

    def members(kinds: Any) -> tuple[Any, ...]:
        return tuple(
            from_numba(emitter, k, emitter.builder.extract_value(code, i)) for i, k in enumerate(kinds)
        )

    if isinstance(numba_type, OperandType):
        numba_type = numba_type.number
    if isinstance(numba_type, (types.Literal, ConstantType)):
        return numba_type.literal_value
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, VecType):
        return Vec(code, numba_type.kind, numba_type.lanes)
    if isinstance(numba_type, PointerType):
        return Pointer(code, numba_type.storage, numba_type.space, writable=numba_type.writable)
    if isinstance(numba_type, (types.Boolean, types.Number)):
        return emitter.scalar(numba_type, code)
    if isinstance(numba_type, types.BaseTuple):
        return getattr(getattr(numba_type, "instance_class", None), "_make", tuple)(members(numba_type))
    if isinstance(numba_type, StructType):
        return numba_type.kind.rebuild(members(numba_type.members), numba_type.facts)
    if isinstance(numba_type, types.SliceType) and emitter.target.index_bits == 64:
        return slice(*members([types.int64] * numba_type.members))
    if isinstance(numba_type, (types.NumberClass, types.DType)):
        return numba_type.dtype.name
    raise TypeError(f"an unrolled function cannot take a {numba_type}")


def pack(emitter: Emitter, like: Any, members: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """The Numba type and code of a tuple or struct, from those of its members."""
    numba_type = _compound_type(like, [member_type for member_type, _ in members])
    code = cgutils.get_null_value(emitter.context.get_value_type(numba_type))
    for i, (_, member) in enumerate(members):
        code = emitter.builder.insert_value(code, member, i)
    return numba_type, code


def to_numba(emitter: Emitter, value: Any) -> tuple[Any, Any]:
    """The Numba type and code of what an unrolled function returned. One lane is a plain scalar."""
    if value is None:
        return types.none, emitter.context.get_dummy_value()
    if isinstance(value, Pointer):
        return PointerType(value.dtype, value.space, value.writable), value.code
    if isinstance(value, (tuple, Struct)):
        return pack(emitter, value, [to_numba(emitter, member) for member in members_of(value)])
    if isinstance(value, Vec) and value.lanes > 1:
        return VecType(value.kind, value.lanes, emitter.element(value.kind, value.lanes)), value.code
    if not isinstance(value, (Vec, int, float)):
        raise TypeError(
            f"an unrolled function returns numbers, vectors and tuples, not {type(value).__name__}"
        )
    return emitter.exactly(value)


def scratch_builder(context: Any, argument_types: tuple[Any, ...]) -> tuple[Any, Any]:
    """A builder and arguments whose code is thrown away: enough to learn a result's type."""
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(t) for t in argument_types])
    function = ir.Function(ir.Module(), signature, "typing")
    return Builder(function.append_basic_block()), function.args
