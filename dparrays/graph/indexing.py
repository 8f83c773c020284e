"""Reading and writing at arrays of indices.

`indices` has an entry for each leading axis: integers, which broadcast together, or None for all of the axis.
Their axes stand in place of those that they index if these are adjacent, and otherwise first, as in NumPy.
An index out of range raises `error` as the program runs, and touches no memory. If it `wraps`, -1 is last.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from ..dtypes import GRAPH_TYPES, HALF_TYPES, INTEGER_TYPES
from ..kernels.blocks.combining import SET, Combiner
from ..kernels.scatter import IMPLEMENTATIONS
from ..kernels.scatter.operands import Scatter
from ..layout import Shape, dense_strides, memory_order
from ..ops.arguments import Array
from ..ops.declaration import Declaration, Options
from ..runtime import Call
from ..scalars.formulas import TABLE, Steps
from .builder import Graph, Operand
from .int8 import int8_parts, widened
from .nodes import Positions, Update, Value, View, dense
from .scans import ON_TRUTH_VALUES
from .views import Expand, Permute, Reshape, Slice, Strided, broadcast_shapes

Indices: TypeAlias = "Sequence[Value | None]"
Error: TypeAlias = type[Exception]
_WITHIN = "an index must lie within its axis"


def _test(graph: Graph, name: str, *operands: Operand) -> Value:
    return graph.map(name, *operands, dtype="bool")


def _within(graph: Graph, x: Value, low: Operand, high: Operand) -> Value:
    return _test(graph, "bitwise_and", _test(graph, "ge", x, low), _test(graph, "le", x, high))


def _located(
    graph: Graph, index: Value, size: int, wraps: bool, error: Error, where: Value | None = None
) -> tuple[Value, Value]:
    """The index counted from the start, and whether it is in range, as it must be `where` it is used."""
    if index.dtype not in INTEGER_TYPES:
        raise IndexError(f"arrays used as indices must hold integers, not {index.dtype}")
    if not size and index.size and not where:
        raise error("an empty axis has no element for an index to name")
    index = graph.cast(index, "int64")
    inside = _within(graph, index, -size if wraps else 0, size - 1)
    holds = _test(graph, "bitwise_or", inside, _test(graph, "logical_not", where)) if where else inside
    index = graph.checked(index, holds, _WITHIN, error)
    if wraps:
        index = graph.map(
            "select", _test(graph, "lt", index, 0), graph.map("add", index, size), index, dtype="int64"
        )
    return index, inside


def _read(graph: Graph, table: Value, index: Value) -> Value:
    """`table[..., index]`, unchecked. The table's other axes broadcast against the index's."""
    steps, index = Steps(), graph.cast(index, "int64")
    element = steps.add("read", table.dtype, steps.input(1, TABLE), steps.input(0, "int64"))
    return graph.formula([index], steps, element, table.dtype, table)


def _safe(graph: Graph, index: Value, size: int, wraps: bool, error: Error) -> Value:
    index, inside = _located(graph, index, size, wraps, error)
    return graph.map("select", inside, index, 0, dtype="int64")


def _flat(graph: Graph, indices: Sequence[Value], strides: Sequence[int]) -> Value:
    terms = (graph.map("mul", index, stride) for index, stride in zip(indices, strides, strict=True))
    return functools.reduce(functools.partial(graph.map, "add"), terms)


class _Selection:
    """The axes of `x[indices]`: the whole ones `before`, then those of the indices, then those `after`."""

    def __init__(self, x: Value, indices: Indices) -> None:
        if len(indices) > len(x.shape):
            raise IndexError(f"the array has {len(x.shape)} axes, but is given {len(indices)} indices")
        self.given = {axis: index for axis, index in enumerate(indices) if index}
        try:
            self.block = broadcast_shapes([index.shape for index in self.given.values()])
        except ValueError:
            shapes = " ".join(str(index.shape) for index in self.given.values())
            raise IndexError(f"indices of shapes {shapes} do not broadcast together") from None
        first, last = min(self.given), max(self.given)
        self.before = list(range(first if last - first < len(self.given) else 0))
        self.after = [a for a in range(len(self.before), len(x.shape)) if a not in self.given]
        self.shape = (*(x.shape[a] for a in self.before), *self.block, *(x.shape[a] for a in self.after))

    def place(self, axis: int) -> int:
        """Of a whole axis, in the selection."""
        return axis if axis in self.before else len(self.shape) - len(self.after) + self.after.index(axis)


def gather(graph: Graph, x: Value, indices: Indices, wraps: bool = True, error: Error = IndexError) -> Value:
    """`x[indices]`, as steps of a formula."""
    if len(indices) < len(x.shape) and (parts := int8_parts(x)):  # only these rows are widened
        values, scales = (gather(graph, part, indices, wraps, error) for part in parts)
        return widened(graph, values, scales, x.dtype)
    s = _Selection(x, indices)
    places = [_safe(graph, index, x.shape[axis], wraps, error) for axis, index in s.given.items()]
    if not x.size:
        return graph.full(s.shape, 0, x.dtype)
    whole = s.before + s.after
    if len(places) == 1:
        table, index = graph.permute(x, [*whole, *s.given]), places[0]
    else:  # one index into x's memory stands for them all
        once = graph.view(
            x, Slice.whole(tuple(n if d else 1 for n, d in zip(x.shape, x.strides, strict=True)))
        )
        order = memory_order(once.layout)
        strides = Expand(x.shape).of(dense(x.dtype, once.shape, order)).strides
        reach = 1 + sum((x.shape[axis] - 1) * strides[axis] for axis in s.given)
        look = Strided((*(x.shape[a] for a in whole), reach), (*(strides[a] for a in whole), 1), 0)
        table = graph.view(graph.reshape(graph.permute(once, order), [once.size]), look)
        index = _flat(graph, places, [strides[axis] for axis in s.given])
    at = len(s.before)
    table = graph.reshape(table, [*table.shape[:at], *[1] * len(s.block), *table.shape[at:]])
    return _read(graph, table, graph.reshape(index, [*index.shape, *[1] * len(s.after)]))


def take(
    graph: Graph, x: Value, axis: int, index: Value, wraps: bool = True, error: Error = IndexError
) -> Value:
    return gather(graph, x, [*[None] * (axis % len(x.shape)), index], wraps, error)


def take_along_axis(
    graph: Graph, x: Value, axis: int, index: Value, wraps: bool = True, error: Error = IndexError
) -> Value:
    """The other axes of x broadcast against the index's."""
    axis, rank = axis % len(x.shape), len(x.shape)
    table = graph.permute(graph.reshape(x, [*x.shape, 1]), [*range(axis), rank, *range(axis + 1, rank), axis])
    return _read(graph, table, _safe(graph, index, x.shape[axis], wraps, error))


def along_axis(graph: Graph, shape: Shape, axis: int, index: Value) -> list[Value]:
    """The indices that take `index` along one axis, and every position along the others."""
    rank = len(shape)
    return [
        index if a == axis % rank else graph.along(graph.positions(n), a, rank) for a, n in enumerate(shape)
    ]


def _scatter(x: Array, indices: Array, values: Array, combine: str, order: Shape, distinct: bool) -> None:
    """Changes x. Its axes, in this `order`, merge into three, as the values' have."""


def _state(call: Call, options: Options) -> Scatter:
    x, by = call.required("x").pick(options.order), Combiner.of(options.combine, call.dtype)
    return Scatter(x, call.given("indices"), call.given("values"), by, options.distinct)


SCATTER = Declaration(_scatter, _state, IMPLEMENTATIONS, image_types=GRAPH_TYPES)
SCATTER.name = "scatter"


def _are_distinct(indices: Sequence[Value], block: Shape) -> bool:
    """Whether positions tell the entries apart along every axis of the block, as in `x[arange(n), y]`."""
    told = set()
    for index in indices:
        source = index
        while isinstance(source.node, View) and isinstance(source.node.look, (Permute, Reshape, Slice)):
            source = source.node.inputs[0]
        if isinstance(source.node, Positions):
            told |= {axis for axis, n in enumerate(index.shape, len(block) - len(index.shape)) if n != 1}
    return all(axis in told or n == 1 for axis, n in enumerate(block))


def _scattered(
    graph: Graph, x: Value, s: _Selection, valid: Value, values: Value, combine: str, distinct: bool
) -> Value:
    """The indices count from the start, and are skipped unless they are `valid`.

    In x's memory order, the axes from the first indexed one to the last become one axis of bins.
    """
    if x.dtype in HALF_TYPES and combine in ("add", "mul", "logaddexp") and not distinct:
        wide = _scattered(graph, graph.cast(x, "float32"), s, valid, values, combine, distinct)
        return graph.cast(wide, x.dtype)
    order = memory_order(x.layout)
    first, last = (end(map(order.index, s.given)) for end in (min, max))
    outer, binned, inner = order[:first], order[first : last + 1], order[last + 1 :]
    between = [axis for axis in binned if axis not in s.given]  # their positions join the indices
    entries = (*s.block, *(x.shape[axis] for axis in between))

    def placed(axis: int) -> Value:
        if axis in between:
            return graph.along(graph.positions(x.shape[axis]), between.index(axis), len(between))
        return padded(s.given[axis])

    def padded(index: Value) -> Value:
        return graph.reshape(index, [*index.shape, *[1] * len(between)])

    sizes = [x.shape[axis] for axis in binned]
    flat = _flat(graph, [*map(placed, binned)], dense_strides(sizes))
    narrow = next(f"int{bits}" for bits in (16, 32, 64) if math.prod(sizes) <= 2 ** (bits - 1))
    flat = graph.expand(graph.map("select", padded(valid), flat, -1, dtype=narrow), entries)
    block = range(len(s.before), len(s.before) + len(s.block))
    axes = [*map(s.place, outer), *block, *map(s.place, (*between, *inner))]
    shape = math.prod(x.shape[a] for a in outer), flat.size, math.prod(x.shape[a] for a in inner)
    values = graph.reshape(graph.permute(graph.expand(values, s.shape), axes), shape)
    options = {"combine": combine, "order": order, "distinct": distinct}
    operands = [x, graph.reshape(flat, [flat.size]), values]
    return graph.add(Update(operands, SCATTER, SCATTER.operands, options, written=[0]))[0]


def scatter(
    graph: Graph,
    x: Value,
    indices: Indices,
    values: Value,
    combine: str = SET,
    wraps: bool = True,
    error: Error = IndexError,
    where: Value | None = None,
) -> Value:
    """x after `x[indices] = values`, where the last write wins, or after combining each value into its place.

    `combine` is "set" or one of `scans.COMBINING`. Indices count only `where` that is true.
    It happens in place if nothing needs x afterwards.
    """
    s = _Selection(x, indices)
    while len(values.shape) > len(s.shape) and values.shape[0] == 1:
        values = graph.reshape(values, values.shape[1:])
    pairs = zip(values.shape[::-1], s.shape[::-1], strict=False)
    if len(values.shape) > len(s.shape) or any(n != 1 and n != wanted for n, wanted in pairs):
        raise ValueError(f"values of shape {values.shape} do not broadcast to the selection's, {s.shape}")
    if combine in ON_TRUTH_VALUES and x.dtype != "bool":
        raise TypeError(f"{combine} at indices needs truth values, not {x.dtype}")
    distinct, valid = _are_distinct([*s.given.values()], s.block), where
    for axis, index in s.given.items():
        s.given[axis], inside = _located(graph, index, x.shape[axis], wraps, error, where)
        valid = _test(graph, "bitwise_and", valid, inside) if valid else inside
    assert valid
    return _scattered(
        graph, x, s, valid, graph.cast(values, x.dtype), ON_TRUTH_VALUES.get(combine, combine), distinct
    )


def _tally(graph: Graph, index: Value, valid: Value, weights: Value | None, length: int) -> Value:
    if weights and weights.shape != index.shape:
        raise ValueError(f"weights must have the shape {index.shape} of what is counted, not {weights.shape}")
    weights = weights or graph.full((), 1, "int64")
    zeros = graph.full([length], 0, weights.dtype)
    return _scattered(graph, zeros, _Selection(zeros, [index]), valid, weights, "add", False)


def bincount(
    graph: Graph,
    index: Value,
    weights: Value | None,
    length: int,
    too_large: tuple[str, Error] = (_WITHIN, IndexError),
) -> Value:
    """The count or the summed weights of each index below `length`. `too_large` is a rule and its error."""
    index = graph.cast(index, "int64")
    above, below = _test(graph, "ge", index, 0), _test(graph, "lt", index, length)
    index = graph.checked(graph.checked(index, above, "bincount takes no negative number"), below, *too_large)
    return _tally(graph, index, _test(graph, "bitwise_and", above, below), weights, length)


def searchsorted(graph: Graph, ordered: Value, x: Value, side: str = "left") -> Value:
    """Where each element belongs in a sorted vector, whose NaNs come last. Both have one type."""

    def is_less(a: Value, b: Value) -> Value:
        before_nan = _test(graph, "gt", _test(graph, "isnan", b), _test(graph, "isnan", a))
        return _test(graph, "bitwise_or", _test(graph, "lt", a, b), before_nan)

    def step(start: Value, skip: int, probe: int) -> Value:
        element = _read(graph, ordered, graph.map("add", start, probe))
        goes_on = is_less(element, x) if side == "left" else _test(graph, "logical_not", is_less(x, element))
        return graph.map("select", goes_on, graph.map("add", start, skip), start, dtype="int64")

    start, left = graph.full(x.shape, 0, "int64"), ordered.size  # the answer is from start to start + left
    while left > 1:
        start, left = step(start, left // 2, left // 2 - 1), left - left // 2
    return step(start, 1, 0) if left else start


def histogram(
    graph: Graph, x: Value, edges: Value, weights: Value | None = None, uniform: bool = False
) -> Value:
    """The counts, or the sums of the weights. Evenly spaced edges are `uniform`, and need no search."""
    bins = edges.size - 1
    if x.dtype != edges.dtype or x.dtype in HALF_TYPES:
        dtype = "float32" if {x.dtype, edges.dtype} <= {"float32", *HALF_TYPES} else graph.widest_float
        x, edges = graph.cast(x, dtype), graph.cast(edges, dtype)
    low, high = (graph.reshape(graph.cut(edges, 0, slice(at, at + 1)), ()) for at in (0, bins))
    inside = _within(graph, x, low, high)
    if uniform:  # rounding may misplace an element, but only across the nearest edge
        share = graph.map("truediv", graph.map("sub", x, low), graph.map("sub", high, low))
        nearest = graph.cast(graph.map("add", graph.map("mul", share, float(bins)), 0.5), "int32")
        nearest = graph.map("clamp", nearest, 0, bins)
        index = graph.map("sub", nearest, _test(graph, "lt", x, _read(graph, edges, nearest)))
    else:
        index = graph.map("sub", searchsorted(graph, edges, x, "right"), 1)
    index = graph.map("minimum", index, bins - 1)  # the last bin includes its upper edge
    return _tally(graph, index, inside, weights, bins)
