"""The rest of NumPy: calls that a run makes between its launches, in the arrays' own library.

While tracing, NumPy runs the call once on made-up data, which gives its results' shapes, types and orders.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..dtypes import address_of, type_name
from ..graph.complexes import PART_TYPES, as_reals, interleaved, split
from ..graph.nodes import Foreign, dense
from ..graph.views import Permute, Strided
from ..layout import Tensor, memory_order
from .arrays import Traced
from .literals import TYPES
from .looks import Through
from .masks import Masked, refuse
from .mistakes import refusal, users_line
from .objects import leaves, mapped
from .offers import is_generator
from .scalars import known
from .table import function_name

if TYPE_CHECKING:
    from .tracer import Tracer

_SHAPED_BY_DATA = """argwhere compress intersect1d nonzero polydiv roots setdiff1d setxor1d trim_zeros union1d
unique unique_all unique_counts unique_inverse unique_values"""
_TYPED_BY_DATA = ("linalg.eig", "linalg.eigvals", "real_if_close", "poly")
_NEEDING_THE_ARRAY = ("shares_memory", "may_share_memory", "frombuffer", "asarray_chkfinite")


class Hole(NamedTuple):
    """Stands for an operand. For a selection, the next operand is its mask."""

    at: int
    masked_axis: int | None = None

    def filled(self, arrays: Sequence[Any]) -> Any:
        if self.masked_axis is None:
            return arrays[self.at]
        return arrays[self.at][(*[slice(None)] * self.masked_axis, arrays[self.at + 1])]


class Target:
    """A call with holes for its arrays. It keeps nothing of the trace alive."""

    def __init__(self, function: Any, arguments: tuple[Any, Any]) -> None:
        self.function, self.arguments = function, arguments
        self.name, self.line = function_name(function), users_line()
        self.operands: list[Tensor] = []  # as the library sees them, with complex types
        self.results: list[Tensor] = []

    def function_in(self, library: Any) -> Any:
        """None if the library lacks it."""
        try:
            return self.function if library is np else operator.attrgetter(self.name)(library)
        except AttributeError:
            return None

    def call(self, function: Any, arrays: Sequence[Any]) -> Any:
        args, kwargs = mapped(lambda x: x.filled(arrays) if type(x) is Hole else x, self.arguments, Hole)
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)


def _sample(x: Traced, layout: Tensor) -> Any:
    """Data that most functions take: zeros as indices, identities as matrices, or else rising fractions."""
    order = memory_order(layout)
    data = np.zeros([x.shape[axis] for axis in order], x.dtype).transpose(np.argsort(order))
    if x.is_known:
        data[...] = x.known
    elif x.ndim > 1 and (x.dtype.kind in "fc" or x.shape[-1] == x.shape[-2]):
        data[..., range(min(x.shape[-2:])), range(min(x.shape[-2:]))] = 1
    elif x.dtype.kind in "fc" and x.size:
        data[...] = np.linspace(0.25, 0.75, x.shape[-1]) if x.ndim else 0.5
    data.flags.writeable = False
    return data


def _probe(target: Target, samples: list[Any], operands: Sequence[Any]) -> Any:
    try:
        return target.call(target.function, samples)
    except (ValueError, RuntimeError) as error:
        if "read-only" not in str(error) and "writeable" not in str(error):
            raise
    raise refusal(f"numpy.{target.name} writes into an operand; use an assignment, `a[...] =`", *operands)


def _check(function: Any, name: str, given: list[Any]) -> None:
    if all(x.is_known for x in given if type(x) is Traced) and Masked not in map(type, given):
        return  # it only gives a view
    if name in _SHAPED_BY_DATA.split() or (name.startswith("histogram") and str in map(type, given)):
        raise refusal(f"the shape of numpy.{name}'s result depends on the data", *given)
    if name in _TYPED_BY_DATA or name.startswith("lib.scimath"):
        raise refusal(f"whether numpy.{name}'s result is complex depends on the data", *given)
    if name in _NEEDING_THE_ARRAY or is_generator(getattr(function, "__self__", None)):
        raise refusal(f"{name} cannot take a traced array", *given)
    if any(callable(x) and not isinstance(x, type) for x in given):
        raise refusal(f"numpy.{name} would call a function on each run; write it with array operations")
    if any(type(x) is Traced and x.layout.dtype == "bfloat16" for x in given):
        raise refusal(f"numpy.{name} is not supported for bfloat16; convert to float32 first")


def call(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, given, arrays = function_name(function), [*leaves((args, kwargs))], list[Traced]()
    _check(function, name, given)

    def hole(x: Any) -> Any:
        if type(x) is Masked:
            arrays.extend([x.full, Traced(t, x.mask)])
            return Hole(len(arrays) - 2, x.axis)
        if type(x) is not Traced and type(x) is not np.ndarray:
            return known(x)
        arrays.append(t.traced(x))
        return Hole(len(arrays) - 1)

    options = {key: x for key, x in kwargs.items() if not key.startswith("overwrite_")}
    target = Target(function, mapped(hole, (args, options)))
    target.operands = [dense(x.layout.dtype, x.shape, memory_order(x.layout)) for x in arrays]
    key = function, repr(target.arguments), *target.operands, *(x.is_known and x.value for x in arrays)
    if key not in t.probed:  # a loop repeats its calls
        t.probed[key] = _outline(t, target, arrays, given)
    outline = t.probed[key]
    if views := [y for y in leaves(outline, _Result) if type(y) is _Result and y.view]:
        if (
            type(outline) is not _Result
            or len(arrays) > 1
            or (name.endswith("as_strided") and not arrays[0].flags.forc)
        ):
            raise refusal(f"the views that numpy.{name} gives are not supported; give it a copy")
        view = arrays[0].seen(Through(target, Permute(memory_order(target.operands[0])), *views[0].view[:1]))
        view.writable &= views[0].view[1]
        return view
    return _recorded(t, target, arrays, outline)


class _Result(NamedTuple):
    layout: Tensor
    kind: type  # an array, or a scalar of NumPy's or Python's
    view: Any = None  # of an operand: where it lies in that, and whether it may be written to


def _outline(t: Tracer, target: Target, arrays: list[Traced], given: list[Any]) -> Any:
    """What the call returns, with a `_Result` for each array and number."""
    samples = [*map(_sample, arrays, target.operands)]
    masks = [
        x.at + 1 for x in leaves(target.arguments, Hole) if type(x) is Hole and x.masked_axis is not None
    ]
    for at in masks:
        samples[at] = np.ones_like(samples[at])

    def outlined(y: Any) -> Any:
        if y is None:
            return y
        data = np.asarray(y)
        if type_name(data.dtype) not in TYPES or (isinstance(y, np.ndarray) and type(y) is not np.ndarray):
            raise refusal(f"numpy.{target.name} gives a {type(y).__name__} of {data.dtype}", *given)
        strides = tuple(stride // data.itemsize for stride in data.strides)
        layout = Tensor("", t.usable(type_name(data.dtype)), data.shape, strides)
        source = next((x for x in samples if np.may_share_memory(x, data)), None)
        if source is None:
            return _Result(dense(layout.dtype, data.shape, memory_order(layout)), type(y))
        start, (low, high) = (address_of(data) - address_of(source)) // data.itemsize, layout.span()
        if source.dtype != data.dtype or start + low < 0 or start + high > source.size:
            raise refusal(f"numpy.{target.name} gives a view with another type, or beyond the array")
        source.flags.writeable = True
        is_writable = np.asarray(next(leaves(target.call(target.function, samples)))).flags.writeable
        return _Result(layout, type(y), (Strided(data.shape, strides, start), is_writable))

    outline = mapped(outlined, _probe(target, samples, given))
    if not masks:
        return outline
    for at in masks:
        samples[at] = np.arange(samples[at].size).reshape(samples[at].shape) != 1
    with contextlib.suppress(ValueError):  # as when a selection meets a whole array
        if mapped(outlined, _probe(target, samples, given)) == outline:
            return outline
    refuse(*given)


def _recorded(t: Tracer, target: Target, arrays: list[Traced], outline: Any) -> Any:
    graph = t.graph
    target.results = [y.layout for y in leaves(outline, _Result) if y is not None]
    inputs, wanted = (
        [interleaved(graph, x.value) for x in arrays],
        [as_reals(x).strides for x in target.operands],
    )
    results = [as_reals(y) for y in target.results]
    node = Foreign(
        inputs,
        target,
        wanted,
        results,
        f"numpy.{target.name}".replace("numpy.scipy", "scipy"),
        "",
        is_pure=True,
    )
    node.line, values = target.line, iter(graph.add(node))

    def stand_in(y: _Result | None) -> Traced | None:
        if y is None:
            return None
        value = split(graph, next(values)) if y.layout.dtype in PART_TYPES else next(values)
        array = Traced.new(t, value, memory_order(y.layout), may_be_scalar=y.kind is not np.ndarray)
        array.is_python = y.kind in (bool, int, float, complex)
        return array

    return mapped(stand_in, outline, _Result)
