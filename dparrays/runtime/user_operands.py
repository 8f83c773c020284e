"""The arguments of a user's kernel: what a caller may give, and what a launch passes on."""

from __future__ import annotations

import inspect
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import DESCRIBERS
from ..backends.place import Place, Spec
from ..dtypes import KERNEL_TYPES, itemsize, numpy_type, type_name
from ..language import Array, Kernel, LocalAccessor, Pointer, carve, private_array
from ..language.fingerprints import Fingerprint
from ..language.typed import load_typed, store_typed
from ..language.values import EMITTER, Struct
from ..layout import Tensor, dense_strides
from ..planning.launch import Variable
from ..planning.plan import ceil_div, round_up

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float", complex: "complex"}
_LOCAL_ALIGNMENT = 16


class Members(NamedTuple):
    """The form of a tuple."""

    kind: type
    forms: tuple[Any, ...]


class Given:
    """One call's arguments. `forms` is all that a launch may depend on: specs, and the numbers' types."""

    __slots__ = "addresses", "arrays", "forms", "numbers"

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.numbers: list[Any] = []
        self.forms = tuple(map(self.take, arguments))

    def take(self, argument: Any) -> Any:
        if dtype := _PYTHON_NUMBERS.get(type(argument)):
            self.numbers.append(argument)
            return "uint64" if dtype == "int64" and argument >= 1 << 63 else dtype
        if describe := DESCRIBERS[type(argument)]:
            address, spec = describe(argument)
            self.arrays.append(argument)
            self.addresses.append(address)
            return spec
        if isinstance(argument, np.generic):
            self.numbers.append(argument)
            return type_name(argument.dtype)
        if isinstance(argument, tuple):
            return Members(
                type(argument) if hasattr(argument, "_make") else tuple, tuple(map(self.take, argument))
            )
        if isinstance(argument, (int, float)):  # an enumeration's member, say
            return self.take(int(argument) if isinstance(argument, int) else float(argument))
        return argument if isinstance(argument, LocalAccessor) else type(argument)


def names_for(kernel: Kernel, arguments: Sequence[Any]) -> list[str]:
    parameters, count = list(inspect.signature(kernel.body).parameters), len(arguments)
    names = parameters[len(parameters) > count :][:count]
    return names + [f"argument {i}" for i in range(len(names), count)]


def named_leaves(forms: Sequence[Any], names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for form, name in zip(forms, names, strict=True):
        if isinstance(form, Members):
            yield from named_leaves(form.forms, [f"{name}[{i}]" for i in range(len(form.forms))])
        elif isinstance(form, type):
            raise TypeError(
                f"{name} must be an array, a number, a tuple or a LocalAccessor, not {form.__name__}"
            )
        elif (dtype := getattr(form, "dtype", form)) not in (*KERNEL_TYPES, "float", "complex"):
            raise TypeError(f"{name} must hold numbers of a type that devices have, not {dtype}")
        else:
            yield name, form


def words_of(number: Any, dtype: str) -> tuple[int, ...]:
    try:
        bits = np.array(number, numpy_type(dtype)).tobytes().ljust(8, b"\0")
    except OverflowError:
        raise ValueError("an integer argument does not fit in 64 bits") from None
    return struct.unpack("QQ"[: len(bits) // 8], bits)


class Scalar(Struct):
    """A number of any type, as 64-bit words that are given anew for each run, or else at an address."""

    parts, facts = ("words",), ("dtype",)

    def __init__(self, dtype: str) -> None:
        self.words: Any = (Variable(dtype),) * ceil_div(itemsize(dtype), 8)
        self.dtype = dtype

    def value(self) -> Any:
        elements, memory = EMITTER.get().elements, private_array(2, "int64")
        number = carve(memory, 0, self.dtype)
        if isinstance(self.words, Pointer):
            store_typed(number, load_typed(self.words, 1))
        else:
            for i, word in enumerate(self.words):
                memory[i] = word
        return elements.load(number, None)


class LocalArray(Struct):
    facts = "start", "shape", "dtype"

    def __init__(self, start: int, shape: tuple[int, ...], dtype: str) -> None:
        self.start, self.shape, self.dtype = start, shape, dtype


class Operands:
    """What a launch passes for arguments of these forms."""

    def __init__(self, kernel: Kernel, forms: Sequence[Any], place: Place) -> None:
        typed = {getattr(form, "dtype", form) for _, form in named_leaves(forms, names_for(kernel, forms))}
        self.real = _real_type(typed - {"float", "complex"}, Fingerprint.of(kernel).names_float64, place)
        self.place, self.local_bytes = place, 0
        self.arrays: list[Array] = []  # each in a buffer that is named by its place here
        self.scalars: list[Scalar] = []
        self.staged: list[int] = []  # the arrays that the device cannot use where they lie
        self.arguments = tuple(map(self._pass, forms))

    def _pass(self, form: Any) -> Any:
        if isinstance(form, Members):
            return getattr(form.kind, "_make", tuple)([self._pass(member) for member in form.forms])
        if isinstance(form, Spec):
            return self._array(form)
        if isinstance(form, LocalAccessor):
            start = round_up(self.local_bytes, _LOCAL_ALIGNMENT)
            self.local_bytes = round_up(start + form.nbytes, 4)
            return LocalArray(start, form.shape, form.dtype)
        scalar = Scalar({"float": self.real, "complex": f"complex{16 * itemsize(self.real)}"}.get(form, form))
        self.scalars.append(scalar)
        return scalar

    def _array(self, spec: Spec) -> Array:
        strides = spec.strides
        if not spec.place and not (spec.regular and self.place.reads_host_memory):
            self.staged.append(len(self.arrays))
            strides = dense_strides(spec.shape)
        adjacent = bool(spec.shape) and (strides[-1] == 1 or spec.shape[-1] == 1 or not math.prod(spec.shape))
        data = Tensor(str(len(self.arrays)), spec.dtype, spec.shape, strides)
        self.arrays.append(Array(data, spec.shape, strides, adjacent, spec.writable))
        return self.arrays[-1]


def _real_type(dtypes: set[str], wants_float64: bool, place: Place) -> str:
    """What Python's floats are. They follow the arrays, as in NumPy."""
    if wants_float64 or dtypes & {"float64", "complex128"}:
        if not place.info.has_float64:
            raise TypeError(f"it uses float64, which {place.label} lacks: use float32")
        return "float64"
    has_floats = any("float" in dtype or "complex" in dtype for dtype in dtypes)
    return "float32" if has_floats or not place.info.has_float64 else "float64"
