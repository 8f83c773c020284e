"""The gradients of some calls that are left to the arrays' library. They are written in NumPy, and traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..graph.complexes import PART_TYPES, interleaved, split
from ..graph.gradients import Flows, NoRuleError
from ..graph.nodes import Foreign, Value
from .arrays import Traced
from .foreign import Hole
from .objects import leaves, mapped

if TYPE_CHECKING:
    from .tracer import Tracer


def of_call(t: Tracer, node: Foreign, grads: list[Value | None], active: Container[Value]) -> Flows:
    """A rule takes the last result's gradient, that result and the call's arguments. It gives the gradients
    of the first arguments. That of a complex number holds those of its two parts.
    """
    target, graph = node.target, t.graph
    holes = [x for x in leaves(target.arguments, Hole) if type(x) is Hole]
    rule = _RULES.get(target.name)
    by_phase = any(grads[:-1]) and target.results[0].dtype in PART_TYPES  # of `slogdet`. A real sign is flat.
    if not rule or by_phase:
        raise NoRuleError(node.name)
    if any(x.masked_axis is not None for x in holes):
        raise NoRuleError(f"{node.name} of a selection")
    if not grads[-1]:
        return

    def stand_in(x: Any, dtype: str) -> Traced:
        return Traced.new(t, split(graph, x) if dtype in PART_TYPES else x)

    arrays = [stand_in(x, like.dtype) for x, like in zip(node.inputs, target.operands, strict=True)]
    args, kwargs = mapped(lambda x: arrays[x.at] if type(x) is Hole else x, target.arguments, Hole)
    g, y = (stand_in(x, target.results[-1].dtype) for x in (grads[-1], node.outputs[-1]))
    args = [t.traced(x) if isinstance(x, list) and not at else x for at, x in enumerate(args)]
    given = [*inspect.signature(target.function).bind(*args, **kwargs).arguments.values()]
    flows = dict(zip(map(id, given), rule(g, y, *args, **kwargs), strict=False))
    for x, array in zip(node.inputs, arrays, strict=True):
        if x in active and id(array) not in flows:
            raise NoRuleError(f"{node.name} of these arguments")
        if x in active:
            yield x, interleaved(graph, t.value(_summed(flows[id(array)], array.shape), array.layout.dtype))


def _summed(x: Any, shape: tuple[int, ...]) -> Any:
    """Undoes broadcasting."""
    axes = tuple(axis for axis, n in enumerate((1,) * (x.ndim - len(shape)) + shape) if n != x.shape[axis])
    return (x.sum(axes) if axes else x).reshape(shape)


def _adjoint(matrix: Any) -> Any:
    return matrix.conj().mT


def _sort(g: Any, _y: Any, a: Any, axis: int | None = -1, *_: Any, **_options: Any) -> Sequence[Any]:
    lines, flow = (a.reshape(-1), np.zeros_like(g)) if axis is None else (a, np.zeros_like(g))
    np.put_along_axis(flow, np.argsort(lines, axis or 0, kind="stable"), g, axis or 0)
    return [flow.reshape(a.shape)]


def _solve(g: Any, y: Any, a: Any, b: Any) -> Sequence[Any]:
    columns = (..., None) if np.ndim(b) == 1 else ...
    flow = np.linalg.solve(_adjoint(a), g[columns])
    return -flow @ _adjoint(y[columns]), flow.reshape(y.shape)


def _log_determinant(g: Any, _y: Any, a: Any) -> Sequence[Any]:
    return [g[..., None, None] * _adjoint(np.linalg.inv(a))]


def _cholesky(g: Any, y: Any, _a: Any, *, upper: bool = False) -> Sequence[Any]:
    """For a matrix that stays symmetric, as in PyTorch and JAX."""
    g, y = (_adjoint(g), _adjoint(y)) if upper else (g, y)
    inverse, inner = np.linalg.inv(y), np.tril(_adjoint(y) @ g)
    flow = _adjoint(inverse) @ (inner + np.tril(inner, -1)) @ inverse
    return [(flow + _adjoint(flow)) / 4]


def _transform(name: str, g: Any, y: Any, a: Any, *args: Any, **options: Any) -> Sequence[Any]:
    """A Fourier transform's adjoint is the other direction, with the other scaling."""
    is_inverse, is_real, is_one = name[0] == "i", "r" in name, name.endswith("t")
    given = (
        dict(zip(("n", "axis", "norm") if is_one else ("s", "axes", "norm"), args, strict=False)) | options
    )
    sizes, usual = given.get("n" if is_one else "s"), -1 if is_one else (-2, -1) if "2" in name else None
    axes = given.get("axis" if is_one else "axes", usual)
    axes = range(-(a.ndim if sizes is None else len(sizes)), 0) if axes is None else axes
    axes = normalize_axis_tuple(axes, a.ndim)
    lengths, last = [y.shape[axis] for axis in axes], axes[-1]
    if is_real and not is_inverse:
        length = sizes if is_one or sizes is None else sizes[-1]
        lengths[-1] = a.shape[last] if length in (None, -1) else length
    norm = {"ortho": "ortho", "forward": "backward"}.get(given.get("norm") or "", "forward")
    other = "ifftn" if not is_inverse else "rfftn" if is_real else "fftn"
    flow = getattr(np.fft, other)(g, lengths, axes, norm)
    if is_real and is_inverse:  # most frequencies stand for two
        counts = np.ones(flow.shape[last], g.dtype)
        counts[1 : (lengths[-1] + 1) // 2] = 2
        flow = flow * counts.reshape(-1, *[1] * (a.ndim - 1 - last))
    flow = flow[tuple(map(slice, a.shape))]
    return [np.pad(flow, [(0, n - m) for n, m in zip(a.shape, flow.shape, strict=True)])]


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "sort": _sort,
    "linalg.solve": _solve,
    "linalg.inv": lambda g, y, _a: [-_adjoint(y) @ g @ _adjoint(y)],
    "linalg.det": lambda g, y, a: _log_determinant(g * y.conj(), y, a),
    "linalg.slogdet": _log_determinant,
    "linalg.cholesky": _cholesky,
}
for _name in (f"{way}fft{axes}" for way in ("", "i", "r", "ir") for axes in ("", "2", "n")):
    _RULES[f"fft.{_name}"] = partial(_transform, _name)
