"""Shape arithmetic: nodes whose inputs are small and known on the host are worked out there, by NumPy.

An array with symbolic sizes in it holds Python objects, so that its arithmetic goes on their tape.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..graph.symbols import any_symbolic
from ..planning.deferral import deferred
from .model import Node
from .table import Unsupported, graph_type

SMALL = 256  # elements
_ZERO = np.float32(0)


class Symbolic(NamedTuple):
    numbers: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Host: TypeAlias = "NDArray[Any] | Symbolic"


def on_host(numbers: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Host:
    if any_symbolic(numbers):
        return Symbolic(tuple(numbers), shape, np.dtype(dtype))
    return np.array(numbers, dtype).reshape(shape)


def as_objects(x: Host) -> NDArray[Any]:
    return np.fromiter(x.numbers, object).reshape(x.shape) if isinstance(x, Symbolic) else x.astype(object)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(np, name.lower()) for name in ("Add", "Abs", "Floor", "Ceil", "Sqrt", "Reciprocal", "Mod")
}
_ELEMENTWISE |= {"Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Pow": np.power}
_ELEMENTWISE |= {"Min": np.minimum, "Max": np.maximum, "Cast": np.asarray, "CastLike": np.asarray}
_EXACT: dict[str, Callable[..., Any]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_EXACT |= {"Cast": lambda size: size, "CastLike": lambda size: size}
_TRUTHS: dict[str, Callable[..., Any]] = {"Equal": np.equal, "Less": np.less, "Greater": np.greater}
_TRUTHS |= {"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
_TRUTHS |= {"Not": np.logical_not, "And": np.logical_and, "Or": np.logical_or}
_BINARY = ("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max")


def _rounded(op: str, source: np.dtype[Any], target: np.dtype[Any], *numbers: Any) -> Any:
    """As arrays of these types would give it."""
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[op](*[np.array(n, source) for n in numbers]).astype(target).item()


def _element(op: str, source: np.dtype[Any], target: np.dtype[Any], *numbers: Any) -> Any:
    if source.kind == target.kind == "i" and target.itemsize >= 4:  # the tape simplifies these
        if op in _EXACT:
            return _EXACT[op](*numbers)
        if op == "Div" and numbers[0] >= 0 and numbers[1] > 0:
            return numbers[0] // numbers[1]
    return deferred(_rounded, op, source, target, *numbers)


def _small(shape: Any) -> tuple[int, ...]:
    if math.prod(sizes := tuple(map(int, shape))) > SMALL:
        raise Unsupported("it is large")
    return sizes


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(
            int(starts[i]), -x.shape[axis]
        )  # going backwards, Python would give nothing from before it
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


def _range(start: Any, limit: Any, delta: Any) -> Any:
    (count,) = _small([max(math.ceil((limit.item() - start.item()) / delta.item()), 0)])
    return start.reshape(()) + np.arange(count, dtype=start.dtype) * delta.reshape(())


def _axes(axes: Any) -> Any:
    return None if axes is None else tuple(np.ravel(axes))


def _product(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    return np.prod(x, _axes(axes) or (() if noop_with_empty_axes else None), x.dtype, keepdims=bool(keepdims))


# With the positions of the inputs that may be symbolic, the first of which has the result's type.
_FIRST, _ALL = range(1), range(1 << 31)
_MOVES: dict[str, tuple[Callable[..., Any], range]] = {
    "Gather": (lambda x, at, axis=0: np.take(x, at, axis), _FIRST),
    "Concat": (lambda *parts, axis: np.concatenate(parts, axis), _ALL),
    "Unsqueeze": (lambda x, axes: np.expand_dims(x, _axes(axes)), _FIRST),
    "Squeeze": (lambda x, axes=None: np.squeeze(x, _axes(axes)), _FIRST),
    "Slice": (_slice, _FIRST),
    "Reshape": (_reshape, _FIRST),
    "Transpose": (lambda x, perm=None: x.transpose(perm), _FIRST),
    "Expand": (
        lambda x, shape: np.broadcast_to(x, _small(np.broadcast_shapes(x.shape, tuple(shape)))),
        _FIRST,
    ),
    "ReduceProd": (_product, _FIRST),
    "Where": (np.where, range(1, 3)),
    "ConstantOfShape": (lambda shape, value=_ZERO: np.full(_small(shape), value.reshape(())), range(0)),
    "Range": (_range, range(0)),
}


def _evaluate(node: Node, inputs: list[Any]) -> Host:
    op, symbolic = node.op, [i for i, x in enumerate(inputs) if type(x) is Symbolic]
    if op in _MOVES:
        function, data = _MOVES[op]
        if not symbolic:
            return np.asarray(function(*inputs, **node.attributes))
        if any(i not in data for i in symbolic):
            raise Unsupported("its size is symbolic")
        dtype = inputs[data.start].dtype
        result = function(
            *[as_objects(x) if i in data else x for i, x in enumerate(inputs)], **node.attributes
        )
    elif op in _TRUTHS:  # a symbolic comparison leaves a guard
        return np.asarray(_TRUTHS[op](*(map(as_objects, inputs) if symbolic else inputs)), bool)
    else:
        source = dtype = inputs[0].dtype
        if op.startswith("Cast"):
            dtype = np.dtype(graph_type(node.attributes["to"])) if op == "Cast" else inputs.pop().dtype
        elif (
            any(node.attributes.values())
            or len(inputs) != (1 + (op in _BINARY))
            or inputs[-1].dtype != source
        ):
            raise Unsupported("it is no plain arithmetic")
        if not symbolic:
            return np.asarray(_ELEMENTWISE[op](*inputs)).astype(dtype)
        element = np.frompyfunc(functools.partial(_element, op, source, dtype), len(inputs), 1)
        result = element(*map(as_objects, inputs))
    result = result if isinstance(result, np.ndarray) else np.fromiter([result], object).reshape(())
    return on_host(result.ravel().tolist(), result.shape, dtype)


_OPERATORS = {*_MOVES, *_TRUTHS, *_ELEMENTWISE}


def evaluate(node: Node, inputs: Sequence[Any]) -> Host | None:
    """None if it is no shape arithmetic, or is wrong, which its handler will say."""
    if node.op not in _OPERATORS:
        return None
    for x in inputs:
        is_small = (
            type(x) is np.ndarray and x.size <= SMALL and x.dtype.isbuiltin == 1 and x.dtype.kind in "biuf"
        )
        if not (is_small or x is None or type(x) is Symbolic):
            return None
    try:
        with np.errstate(all="ignore"):
            return _evaluate(node, list(inputs))
    except (Unsupported, ArithmeticError, LookupError, TypeError, ValueError):
        return None
