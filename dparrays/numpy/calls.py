"""Where each call of one of NumPy's functions goes. The first of these ways that can take it does:

1. NumPy itself, while tracing, if the operands are known and small.
2. The function of ours that `table` lists, which adds nodes to the graph.
3. NumPy's own Python for it, on stand-ins, if `borrowed` lists it.
4. NumPy itself, if the operands are known.
5. The arrays' own library, between the launches of each run.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph.views import broadcast_shapes
from . import (  # noqa: F401
    borrowed,
    creation,
    foreign,
    functions,
    histograms,
    indexing,
    masks,
    products,
    reductions,
    ufuncs,
)
from .arrays import Traced
from .literals import is_traceable
from .masks import Masked
from .mistakes import refusal
from .objects import leaves, mapped
from .offers import Offer, is_generator, unwrapped
from .scalars import TracedFloat, known, taped
from .table import FUNCTIONS, function_name

if TYPE_CHECKING:
    from .tracer import Tracer

Way = Callable[["Tracer", Any, tuple[Any, ...], dict[str, Any]], Any]

STAND_INS = (Traced, TracedFloat, Masked)
# They look only at shapes and types.
_ASKING = {"shape", "ndim", "size", "isscalar", "iterable", "iscomplexobj", "isrealobj", "einsum_path"}
_ASKING |= {"result_type", "can_cast", "common_type"}
_ASKING |= {"diag_indices_from", "tril_indices_from", "triu_indices_from"}
# Their results may be far larger than their operands, so they decide for themselves what stays known.
_GROWING = {*creation.NAMES, "meshgrid", "outer", "kron", "tile", "fromfunction"}


def call(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, given = function_name(function), [*leaves((args, kwargs))]
    stand_ins = [x for x in given if type(x) in STAND_INS]
    if Offer in map(type, given):
        args, kwargs = mapped(unwrapped, (args, kwargs))
    if name in ("shape", "size") and Masked in map(type, stand_ins):
        return getattr(stand_ins[0], name) if len(args) == 1 else masks.refuse(*stand_ins)
    if name in _ASKING:
        return _on_host(t, function, *mapped(_likeness, (args, kwargs)))
    is_pure = not is_generator(getattr(function, "__self__", None))
    if stand_ins and is_pure and (number := taped(function, args, kwargs)) is not None:
        return number
    try:
        for way in _ways(t, function, name, stand_ins):
            if (result := way(t, function, args, kwargs)) is not NotImplemented:
                return result
    except TypeError:
        t.ask_for_data((args, kwargs))
        raise
    raise AssertionError(name)


def _likeness(thing: Any) -> Any:
    if type(thing) is TracedFloat:
        return thing.example
    if type(thing) is Masked:
        return np.empty((0,) * thing.ndim, thing.dtype)
    if type(thing) is not Traced:
        return thing
    return thing.__class__() if thing.is_scalar else np.broadcast_to(np.zeros((), thing.dtype), thing.shape)


def _ways(t: Tracer, function: Any, name: str, stand_ins: list[Any]) -> tuple[Way, ...]:
    if Masked in map(type, stand_ins):
        return _masked, _left
    shapes = [t.traced(x).shape for x in stand_ins if type(x) is Traced]
    if not all(x.is_known for x in stand_ins if type(x) is Traced):
        return _own, _left
    if not t.lessons.traces_made and not stand_ins:
        return (_on_host,)
    if (type(function) is np.ufunc and not function.signature) or name == "where":
        shapes = [broadcast_shapes(shapes)]
    is_small = all(math.prod(shape) <= t.lessons.most_known for shape in shapes)
    is_small |= function in (operator.getitem, operator.setitem)  # a loop may fill or read it one by one
    t.has_outgrown |= not is_small
    if not is_small or TracedFloat in map(type, stand_ins) or name in _GROWING or name.endswith(".outer"):
        return _own, _on_host, _left
    return _on_host, _own, _left


def _on_host(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Not implemented if it gives a view of a stand-in's data, which has to share that one's cell."""
    given = [*leaves((args, kwargs))]
    arrays = {id(x): (x, _data(x)) for x in given if type(x) is Traced}
    is_indexing = function in (operator.getitem, operator.setitem)
    before = [None if is_indexing else data.tobytes() for _, data in arrays.values()]
    real_args, real_kwargs = mapped(
        lambda x: arrays[id(x)][1] if id(x) in arrays else known(x), (args, kwargs)
    )
    result = function(*real_args, **real_kwargs)
    for (x, data), old in zip(arrays.values(), before, strict=True):
        if (function is operator.setitem and x is args[0]) or (old is not None and old != data.tobytes()):
            x.cell.value = None
            x.cell.version += 1
    same = {id(data): x for x, data in arrays.values()}
    new = [y for y in leaves(result) if type(y) is np.ndarray and id(y) not in same]
    if any(np.may_share_memory(y, data) for y in new for _, data in arrays.values()):
        return NotImplemented
    others = [x for x in given if type(x) is np.ndarray]

    def stand_in(y: Any) -> Any:
        is_new = (
            t.lessons.traces_made and is_traceable(y) and not any(np.may_share_memory(y, x) for x in others)
        )
        return same[id(y)] if id(y) in same else t.literals.made(y) if is_new else y

    return mapped(stand_in, result) if new or same else result


def _data(array: Traced) -> Any:
    data = array.known
    if not array.writable:
        data = data.view()
        data.flags.writeable = False
    return data


@functools.lru_cache(maxsize=256)
def _parameters(function: Any) -> list[str]:
    """The positional ones."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # as for the functions in C of older versions
        return []
    return [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]


def _storing(way: Way) -> Way:
    """Gives `out`, and a ufunc's `where`, to a way that only computes."""

    @functools.wraps(way)
    def stored(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "out" in (names := _parameters(function))[: len(args)]:
            at = names.index("out")
            args, kwargs = args[:at], dict(zip(names[at:], args[at:], strict=False)) | kwargs
        options = {name: x for name, x in kwargs.items() if x is not np._NoValue}
        out, where, casting = options.pop("out", None), True, "unsafe"
        if type(function) is np.ufunc:
            args, out = args[: function.nin], args[function.nin :] or out
            where, casting = options.pop("where", True), options.get("casting", "same_kind")
            if t.differentiates and type(where) is Traced:
                args = tuple(masks.guarded(t, x, where) for x in args)
        result = way(t, function, args, options)
        if out is ...:  # an array, even for a scalar
            return result[...] if type(result) is Traced and result.is_scalar else result
        outs = out if type(out) is tuple else (out,)
        if result is NotImplemented or all(x is None for x in outs):
            return result
        pairs = zip(outs, result if type(result) is tuple else [result], strict=True)
        results = tuple(y if x is None else _store(t, function, x, y, where, casting) for x, y in pairs)
        return results if len(results) > 1 else results[0]

    return stored


def _store(t: Tracer, function: Any, out: Any, result: Any, where: Any, casting: Any) -> Any:
    if type(out) is Masked:
        out[...] = result
        return out
    target, y = t.target(out), t.traced(result)
    is_castable = "bfloat16" in (y.layout.dtype, target.layout.dtype) or np.can_cast(
        y.dtype, target.dtype, casting
    )
    if not is_castable:
        raise refusal(
            f"the {y.dtype} result of numpy.{function_name(function)} cannot go to an array of {target.dtype}"
        )
    if type(function) is not np.ufunc and function_name(function) != "clip" and y.shape != target.shape:
        raise ValueError(f"out must have shape {y.shape} (the result's), not {target.shape}")
    target.write(y, None if where is True else indexing.mask_for(t, where, target.shape))
    return out


@_storing
def _own(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, ufunc = function_name(function), getattr(function, "__self__", None)
    if type(function) is np.ufunc and not function.signature:
        return FUNCTIONS["ufunc"](t, function, *args, **kwargs)
    if type(ufunc) is np.ufunc:
        name, args = f"ufunc.{function.__name__}", (ufunc, *args)
    result = FUNCTIONS[name](t, *args, **kwargs) if name in FUNCTIONS else NotImplemented
    return borrowed.call(t, name, args, kwargs) if result is NotImplemented else result


def _masked(t: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if masks.is_elementwise(function):
        return masks.elementwise(t, function, args, kwargs)
    return _own(t, function, args, kwargs) if masks.is_taken(function) else NotImplemented


_left = _storing(foreign.call)
