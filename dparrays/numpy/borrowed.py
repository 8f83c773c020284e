"""Functions that NumPy writes in Python, over functions that we trace. Its own code runs on the stand-ins.

So each keeps the keywords, checks and corner cases of the NumPy that is installed. If that code should need
an array's data, the function is left to the library instead.
"""

from __future__ import annotations

import functools
import inspect
import operator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Traced
from .offers import offer

if TYPE_CHECKING:
    from .tracer import Tracer

NAMES = """
append array_split atleast_1d atleast_2d atleast_3d column_stack dsplit dstack expand_dims flip fliplr flipud
hsplit hstack matrix_transpose moveaxis resize rollaxis rot90 split stack tile unstack vsplit vstack
fft.fftshift fft.ifftshift block diag fill_diagonal fromfunction ix_ meshgrid put_along_axis tril triu
angle iscomplex isclose isneginf isposinf isreal nan_to_num polyval select sinc
corrcoef cov cross cumulative_prod cumulative_sum diff gradient kron outer ptp trapezoid
linalg.cross linalg.matmul linalg.matrix_norm linalg.matrix_power linalg.matrix_transpose linalg.multi_dot
linalg.norm linalg.outer linalg.tensordot linalg.trace linalg.vecdot linalg.vector_norm
"""


def call(t: Tracer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name not in NAMES.split():
        return NotImplemented
    function, refusal = inspect.unwrap(operator.attrgetter(name)(np)), t.refusal
    try:
        if t.differentiates and name.endswith("norm") and args and type(args[0]) is Traced:
            # Where a norm is zero, so is its gradient.
            sizes = _rebound(function)(*args[:3], **kwargs | {"keepdims": True})
            args = np.where(sizes == 0, 0, args[0]), *args[1:]
        return _rebound(function)(*args, **kwargs)
    except (TypeError, AttributeError):
        if name == "fromfunction":  # the mistake is in the user's function
            raise
        t.refusal = refusal
        return NotImplemented


@functools.cache
def _rebound(function: FunctionType) -> FunctionType:
    names = _Names(__builtins__=function.__globals__["__builtins__"], __name__=function.__module__)
    names.real = function.__globals__
    copy = FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _traceable(thing: Any) -> Any:
    if thing is np.broadcast:  # which is only asked for its shape
        return lambda *arrays: np.broadcast(*(np.broadcast_to(0, np.shape(x)) for x in arrays))
    if isinstance(thing, ModuleType):
        return _Module(thing) if thing.__name__.startswith("numpy") else thing
    if type(thing) is FunctionType and thing.__name__.startswith("_"):  # a helper of NumPy's
        return _rebound(thing)
    public = getattr(np, getattr(thing, "__name__", ""), None)
    if callable(thing) and getattr(public, "__wrapped__", public) is thing:
        return offer(public)
    return offer(thing) if type(thing) in (np.ufunc, type(np.sum)) else thing


class _Names(dict[str, Any]):
    real: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return _traceable(self.real[name])


class _Module:
    def __init__(self, real: ModuleType) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return _traceable(getattr(self._real, name))
