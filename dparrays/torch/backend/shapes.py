"""ATen's views, copies, concatenations, paddings and reductions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...dtypes import FLOAT_TYPES, HALF_TYPES
from ...graph import moving
from ...graph.nodes import Value, real_type
from ...graph.reductions import reduced
from ...graph.symbols import example
from ...graph.views import Slice, Strided, span
from ...layout import Shape, Tensor, memory_order
from .operators import base_of
from .sizes import Unsupported
from .translation import Translation, aten, rule

_EXACT_FLOATS = 2**22  # integers up to this, and their differences, are exact in float32


@rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
def _reshape(t: Translation, x: Value, *_sizes: Any) -> Value:
    return t.graph.reshape(x, t.result.shape)


@rule(aten.clone, aten.lift_fresh_copy, aten._to_copy, torch.ops.prims.convert_element_type)
def _same(_t: Translation, x: Value, *_type: Any, **_options: Any) -> Value:
    return x


@rule(aten.arange)
def _arange(t: Translation, *numbers: Any, **_options: Any) -> Value:
    if t.result.dtype in HALF_TYPES or any(isinstance(example(n), float) for n in numbers):
        raise Unsupported("PyTorch rounds its floats in a way of its own")
    if t.result.dtype in FLOAT_TYPES and max(map(abs, numbers)) > _EXACT_FLOATS:
        raise Unsupported("PyTorch rounds its floats in a way of its own")
    start, _, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    y = t.graph.map("mul", t.graph.positions(t.result.shape[0]), step)
    return y if example(start) is start and not start else t.graph.map("add", y, start)


@rule(aten.copy.default)
def _copy(t: Translation, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return t.graph.expand(t.graph.cast(source, x.dtype), x.shape)


@rule(aten.permute)
def _permute(t: Translation, x: Value, dims: Sequence[int]) -> Value:
    return t.graph.permute(x, dims)


@rule(aten.transpose.int, aten.t)
def _transpose(t: Translation, x: Value, first: int = 0, second: int = -1) -> Value:
    axes = list(range(len(x.shape)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return t.graph.permute(x, axes)


@rule(aten.expand)
def _expand(t: Translation, x: Value, _size: Any, **_options: Any) -> Value:
    return t.graph.expand(x, t.result.shape)


@rule(aten.slice.Tensor)
def _slice(
    t: Translation, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return t.graph.cut(x, dim, slice(start, end, step))


def _at(index: int) -> slice:
    return slice(index, index + 1 or None)


@rule(aten.select.int)
def _select(t: Translation, x: Value, dim: int, index: int) -> Value:
    return t.graph.reshape(t.graph.cut(x, dim, _at(index)), t.result.shape)


@rule(aten.unbind.int)
def _unbind(t: Translation, x: Value, dim: int = 0) -> list[Value]:
    return [_select(t, x, dim, index) for index in range(x.shape[dim])]


@rule(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor)
def _split(t: Translation, x: Value, _sizes: Any, dim: int = 0) -> list[Value]:
    ends = [0, *itertools.accumulate(t.sizes.number(part.shape[dim]) for part in t.node.meta["val"])]
    return [t.graph.cut(x, dim, span(start, stop - start)) for start, stop in itertools.pairwise(ends)]


@rule(aten.flip)
def _flip(t: Translation, x: Value, dims: Sequence[int]) -> Value:
    return functools.reduce(functools.partial(moving.flip, t.graph), dims if x.shape else (), x)


@rule(aten.roll)
def _roll(t: Translation, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    graph, y = t.graph, x if dims else t.graph.reshape(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True) if x.size and x.shape else ():
        y = moving.roll(graph, y, shift, dim)
    return graph.reshape(y, x.shape)


def _storage_of(t: Translation, source: Node) -> Value:
    """As a vector."""
    base = base_of(source)
    if not t.has_whole_storage(base) or base.meta["val"].dtype != source.meta["val"].dtype:
        raise Unsupported("its operand may be part of a larger tensor")
    x = t.values[base]
    return t.graph.reshape(t.graph.permute(x, memory_order(t.eager(base))), [x.size])


@rule(aten.as_strided)
def _as_strided(t: Translation, _x: Value, size: Shape, stride: Shape, *_offset: Any) -> Value:
    storage = _storage_of(t, t.node.all_input_nodes[0])
    look = Strided(tuple(size), tuple(stride), t.sizes.number(t.node.meta["val"].storage_offset()))
    if look.start + t.result.span()[1] > storage.size:
        raise Unsupported("it reaches past its storage")
    return t.graph.view(storage, look)


@rule(aten.as_strided_scatter)
def _as_strided_scatter(
    t: Translation, x: Value, part: Value, size: Shape, stride: Shape, storage_offset: int | None = None
) -> Value:
    """One that replaces every element, as in the gradient of an `as_strided` that only changes strides."""
    region = Tensor("", x.dtype, tuple(size), tuple(stride))
    covers = region.size == x.size and region.is_dense(memory_order(region)) and not storage_offset
    if not covers or not t.has_whole_storage(t.node.all_input_nodes[0]):
        raise Unsupported("it replaces only part of a storage")
    storage = t.graph.reshape(t.graph.permute(part, memory_order(region)), [x.size])
    return t.graph.view(storage, Strided(x.shape, t.result.strides, 0))


@rule(aten.repeat)
def _repeat(t: Translation, x: Value, repeats: Sequence[int]) -> Value:
    return moving.tile(t.graph, x, repeats)


@rule(aten.pixel_shuffle)
def _pixel_shuffle(t: Translation, x: Value, factor: int) -> Value:
    *_, channels, height, width = x.shape
    samples = x.size // max(channels * height * width, 1)
    blocks = t.graph.reshape(x, [samples, channels // factor**2, factor, factor, height, width])
    return t.graph.reshape(t.graph.permute(blocks, [0, 1, 4, 2, 5, 3]), t.result.shape)


@rule(aten.cat)
def _cat(t: Translation, parts: Sequence[Value], dim: int = 0) -> Any:
    filled = [t.graph.cast(x, t.result.dtype) for x in parts if x.size]
    return t.graph.concatenate(filled, dim) if filled else _filled(0.0, t)


@rule(aten.stack)
def _stack(t: Translation, parts: Sequence[Value], dim: int = 0) -> Any:
    shape = list(t.result.shape)
    shape[dim] = 1
    return _cat(t, [t.graph.reshape(x, shape) for x in parts], dim)


@rule(aten.slice_scatter)
def _slice_scatter(
    t: Translation,
    x: Value,
    part: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    region = Slice.along(x.shape, dim, slice(start, end, step))
    return t.graph.overlay(x, region, t.graph.reshape(t.graph.cast(part, x.dtype), region.of(x.layout).shape))


@rule(aten.select_scatter)
def _select_scatter(t: Translation, x: Value, part: Value, dim: int, index: int) -> Any:
    return _slice_scatter(t, x, part, dim, index, _at(index).stop)


@rule(aten.slice_backward)
def _slice_backward(t: Translation, grad: Value, _sizes: Any, *where: Any) -> Any:
    return _slice_scatter(t, _filled(0.0, t), grad, *where)


@rule(aten.select_backward)
def _select_backward(t: Translation, grad: Value, _sizes: Any, *where: Any) -> Any:
    return _select_scatter(t, _filled(0.0, t), grad, *where)


def _filled(number: float, t: Translation, *_arguments: Any, **_options: Any) -> Value:
    return t.graph.full(t.result.shape, bool(number) if t.result.dtype == "bool" else number, t.result.dtype)


for _kind, _number in (("zeros", 0.0), ("empty", 0.0), ("ones", 1.0)):
    rule(*(getattr(aten, name) for name in (_kind, f"{_kind}_like", f"new_{_kind}")))(
        functools.partial(_filled, _number)
    )
rule(aten.empty_strided, aten.new_empty_strided)(functools.partial(_filled, 0.0))


@rule(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor)
def _full(t: Translation, *arguments: Any, **_options: Any) -> Value:
    return _filled(arguments[-1], t)


def _pad(border: str, t: Translation, x: Value, padding: Sequence[int], value: float = 0.0) -> Value:
    pairs = list(zip(padding[-2::-2], padding[::-2], strict=True))
    pairs = [*[(0, 0)] * (len(x.shape) - len(pairs)), *pairs]
    y = t.graph.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], border, value)
    cuts = (span(max(-a, 0), n + min(a, 0) + min(b, 0)) for n, (a, b) in zip(y.shape, pairs, strict=True))
    return t.graph.view(y, Slice(tuple(cuts)))


rule(aten.constant_pad_nd)(functools.partial(_pad, "constant"))
for _kind, _border in (("reflection", "reflect"), ("replication", "edge")):
    rule(*(getattr(aten, f"{_kind}_pad{rank}d") for rank in (1, 2, 3)))(functools.partial(_pad, _border))


def reduce(
    kind: str,
    t: Translation,
    x: Value,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    correction: float = 0,
) -> Value:
    if not x.size or not x.shape:
        raise Unsupported("there is nothing to reduce")
    if x.dtype not in FLOAT_TYPES and t.result.dtype not in FLOAT_TYPES:
        dtype = True  # an integer sum is an int64, and `any` a truth value
    axes = tuple(
        axis % len(x.shape) for axis in ([dim] if isinstance(dim, int) else dim or range(len(x.shape)))
    )
    return reduced(t.graph, t.graph.cast(x, t.result.dtype) if dtype else x, kind, axes, keepdim, correction)


for _kind, _operators in (
    ("sum", [aten.sum]),
    ("prod", [aten.prod]),
    ("mean", [aten.mean]),
    ("max", [aten.amax, aten.max.default]),
    ("min", [aten.amin, aten.min.default]),
):
    rule(*_operators)(functools.partial(reduce, _kind))


def _position(kind: str, t: Translation, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if not x.size or not x.shape:
        raise Unsupported("there is nothing to reduce")
    axes = tuple(range(len(x.shape))) if dim is None else (dim % len(x.shape),)
    return reduced(t.graph, x, f"arg{kind}", axes, keepdim)


def _extreme(kind: str, t: Translation, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [reduce(kind, t, x, dim, keepdim), _position(kind, t, x, dim, keepdim)]


for _kind in ("max", "min"):
    rule(getattr(aten, f"arg{_kind}"))(functools.partial(_position, _kind))
    rule(getattr(aten, _kind).dim)(functools.partial(_extreme, _kind))


def _reduce_truths(kind: str, t: Translation, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    if dim is not None and not isinstance(dim, int) and not dim:  # unlike in a sum, that means no axis
        return t.graph.cast(x, "bool")
    return reduce(kind, t, t.graph.cast(x, "bool"), dim, keepdim)


rule(aten.any)(functools.partial(_reduce_truths, "max"))
rule(aten.all)(functools.partial(_reduce_truths, "min"))


@rule(aten.var.correction)
def _var(
    t: Translation, x: Value, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Value:
    return reduce("var", t, x, dim, keepdim, correction=1 if correction is None else correction)


@rule(aten.var_mean.correction)
def _var_and_mean(t: Translation, x: Value, dim: Any = None, **options: Any) -> list[Value]:
    return [_var(t, x, dim, **options), reduce("mean", t, x, dim, options.get("keepdim", False))]


@rule(aten.std.correction)
def _deviation(t: Translation, x: Value, dim: Any = None, **options: Any) -> Value:
    """The variance of narrow floats may be out of their range."""
    return t.graph.map("sqrt", _var(t, t.graph.cast(x, real_type(x.dtype)), dim, **options))


@rule(aten.linalg_vector_norm)
def _norm(t: Translation, x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Value:
    if ord != 2:
        raise Unsupported("dparrays has only the Euclidean norm")
    return t.graph.map(
        "sqrt", reduce("sum", t, t.graph.map("square", x, dtype=real_type(x.dtype)), dim, keepdim)
    )


@rule(aten._weight_norm_interface)
def _weight_norm(t: Translation, v: Value, g: Value, dim: int = 0) -> list[Value]:
    others = [axis for axis in range(len(v.shape)) if axis != dim % len(v.shape)]
    norm = _norm(t, v, 2, others, True) if others else t.graph.map("abs", v)
    return [t.graph.map("mul", v, t.graph.map("truediv", g, norm, dtype=norm.dtype)), norm]
