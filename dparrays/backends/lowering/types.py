"""Numba's types for vectors and pointers, and the crossing between Numba and unrolled code."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models

from ...lang import Pointer, Vec
from ...layout import Tensor
from .emitter import I64, Emitter, pointer_type, vector_type


class VecType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, lanes: int, element: Any) -> None:
        self.kind, self.lanes, self.code_type = kind, lanes, vector_type(element, lanes)
        super().__init__(f"Vec_{kind}_{lanes}x{element}")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: str, space: str = "global") -> None:
        self.storage, self.space, self.code_type = dtype, space, pointer_type(dtype, space)
        super().__init__(f"Pointer_{space}_{dtype}")


class ConstantType(types.Dummy):  # type: ignore[misc]
    """A captured named tuple, which unrolled functions receive as the Python object it is."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.literal_value = value
        super().__init__(repr(value))


class Constant:
    def __init__(self, value: tuple[Any, ...]) -> None:
        self._numba_type_ = ConstantType(value)


class RegisterModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: VecType | PointerType) -> None:
        super().__init__(manager, numba_type, numba_type.code_type)


def tuple_type(like: tuple[Any, ...], members: list[Any]) -> Any:
    named = type(like) if hasattr(like, "_fields") else None
    return types.BaseTuple.from_types(members, named)


def argument_type(argument: Any) -> Any:
    """The type of a kernel's argument: a tensor, an integer, or nested tuples of them."""
    if isinstance(argument, tuple):
        return tuple_type(argument, [argument_type(member) for member in argument])
    return PointerType(argument.dtype) if isinstance(argument, Tensor) else types.int64


def from_numba(emitter: Emitter, numba_type: Any, code: Any) -> Any:
    """What an unrolled function sees of a Numba value. Literals stay Python constants."""
    builder = emitter.builder
    if isinstance(numba_type, (types.Literal, ConstantType)):
        return numba_type.literal_value
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, VecType):
        return Vec(code, numba_type.kind, numba_type.lanes)
    if isinstance(numba_type, PointerType):
        return Pointer(code, numba_type.storage, numba_type.space)
    if isinstance(numba_type, types.Boolean):
        return Vec(code, "mask", 1)
    if isinstance(numba_type, types.Integer):
        return Vec(emitter.resize(code, emitter.element("index", 1)), "index", 1)
    if isinstance(numba_type, types.Float):  # a literal, so the conversion is folded away
        return Vec(emitter.recast(code, numba_type.name, emitter.target.real, 1), "real", 1)
    if isinstance(numba_type, types.BaseTuple):
        members = [
            from_numba(emitter, member, builder.extract_value(code, i)) for i, member in enumerate(numba_type)
        ]
        named = getattr(numba_type, "instance_class", None)
        return named(*members) if named else tuple(members)
    raise TypeError(f"an unrolled function cannot take a {numba_type}")


def to_numba(context: Any, emitter: Emitter, value: Any) -> tuple[Any, Any]:
    """The Numba type and code of what an unrolled function returned."""
    if value is None:
        return types.none, context.get_dummy_value()
    if isinstance(value, Pointer):
        return PointerType(value.dtype, value.space), value.code
    if isinstance(value, tuple):
        members = [to_numba(context, emitter, member) for member in value]
        numba_type = tuple_type(value, [member_type for member_type, _ in members])
        code = cgutils.get_null_value(context.get_value_type(numba_type))
        for i, (_, member) in enumerate(members):
            code = emitter.builder.insert_value(code, member, i)
        return numba_type, code
    (vector,) = emitter.unify(value)
    if vector.lanes == 1 and vector.kind == "mask":
        return types.boolean, vector.code
    if vector.lanes == 1 and vector.kind == "index":
        return types.int64, emitter.resize(vector.code, I64)
    element = emitter.element(vector.kind, vector.lanes)
    return VecType(vector.kind, vector.lanes, element), vector.code


def scratch_builder(context: Any, argument_types: tuple[Any, ...]) -> tuple[Any, Any]:
    """A builder and arguments whose code is thrown away: enough to learn a result's type."""
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(t) for t in argument_types])
    function = ir.Function(ir.Module(), signature, "typing")
    return ir.IRBuilder(function.append_basic_block()), function.args
