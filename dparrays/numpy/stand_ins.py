"""What the stand-ins for arrays and for selections by a mask have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

if TYPE_CHECKING:
    from .arrays import Traced
    from .tracer import Tracer

# These do what the function of the same name does.
METHODS = """all any argmax argmin argpartition argsort astype choose clip cumprod cumsum diagonal dot max
mean min nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""


def is_basic(entry: Any) -> bool:
    """Of an index."""
    kind = type(entry)
    return kind is int or kind is slice or entry is None or entry is ... or issubclass(kind, np.integer)


class StandIn(NDArrayOperatorsMixin):
    """It hands NumPy's calls to the tracer."""

    tracer: Tracer
    is_python = False  # a scalar of Python's, which adapts to an array's type

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return self.tracer.call(ufunc if method == "__call__" else getattr(ufunc, method), operands, options)

    def __array_function__(self, function: Any, _types: Any, operands: Any, options: Any) -> Any:
        return self.tracer.call(function, operands, options)

    def _method(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.tracer.call(getattr(np.ndarray, name), (self, *args), kwargs)

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self  # type: ignore[attr-defined]

    conj = conjugate


def _for_pythons_numbers(name: str) -> Callable[..., Any]:
    """Unlike the ufunc, an operator keeps them Python's, and takes truth values for integers."""
    plain, keeps_truth = getattr(StandIn, name), name.endswith(("and__", "or__"))

    def apply(self: Any, *others: Any) -> Any:
        if not self.is_python or not all(x.__class__ in (bool, int, float, complex) for x in others):
            return plain(self, *others)
        y = plain(self.astype(int) if self.dtype == bool and not keeps_truth else self, *others)
        y.is_python = True
        return y

    return apply


BINARY = "add sub mul truediv floordiv mod pow lshift rshift and xor or"
_OTHERS = "lt le gt ge eq ne neg pos abs invert"
for _name in (*BINARY.split(), *(f"r{name}" for name in BINARY.split()), *_OTHERS.split()):
    setattr(StandIn, f"__{_name}__", _for_pythons_numbers(f"__{_name}__"))


class Flat:
    """An array's `flat`."""

    def __init__(self, array: Traced) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> Any:
        return self.array.reshape(-1)[index].copy()

    def __setitem__(self, index: Any, given: Any) -> None:
        flat = self.array.reshape(-1)
        flat[index] = np.ravel(given) if index is ... else given
        if flat.cell is not self.array.cell:
            self.array[...] = flat.reshape(self.array.shape)

    def __len__(self) -> int:
        return self.array.size
