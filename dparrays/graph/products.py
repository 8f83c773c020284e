"""NumPy's products, of operands of one type: as `linear`, as `matmul`, or as a sum that fuses.

Integers, outer products and batches of tiny matrices would leave a GEMM's tiles empty. They become a product
of broadcast views and its sum, which later passes join with each other and with their neighbours.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..dtypes import FLOAT_TYPES
from ..layout import Shape
from ..ops.linear import GRAM, LINEAR
from ..ops.matmul import MATMUL, product_shape
from .builder import Graph
from .int8 import int8_source
from .nodes import Value, View, real_type
from .reductions import reduced
from .symbols import example
from .views import Permute, broadcast_shapes

Labels = Sequence[Hashable]

_TINY = 512  # multiply-adds of one product in a batch, up to which a task's upkeep would outweigh them
_TINY_MATRIX, _MANY_ROWS = 16, 4096  # elements, as of a rotation; points that it is applied to
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _summed(graph: Graph, x: Value, axes: Shape) -> Value:
    if not axes:
        return x
    if not example(x.size) and not x.size:
        return graph.full([n for axis, n in enumerate(x.shape) if axis not in axes], 0, x.dtype)
    return reduced(graph, x, "max" if x.dtype == "bool" else "sum", axes, keep=False)


def _sum_of_products(graph: Graph, a: Value, b: Value, axes: Shape) -> Value:
    dtype = real_type(a.dtype) if a.dtype in FLOAT_TYPES and axes else a.dtype
    products = graph.map("bitwise_and" if dtype == "bool" else "mul", a, b, dtype=dtype)
    return graph.cast(_summed(graph, products, axes), a.dtype)


def _suits_a_gemm(dtype: str, batch: int, rows: int, columns: int, depth: int) -> bool:
    batch, rows, columns, depth = map(example, (batch, rows, columns, depth))
    is_tiny = batch > 1 and (rows * columns == 1 or rows * columns * depth <= _TINY)
    is_tiny |= batch * max(rows, columns) >= _MANY_ROWS and min(rows, columns) * depth <= _TINY_MATRIX
    return dtype in FLOAT_TYPES and not is_tiny


def _is_transpose(a: Value, b: Value) -> bool:
    return isinstance(a.node, View) and a.node.look == Permute((1, 0)) and a.node.inputs[0] is b


def matmul(graph: Graph, a: Value, b: Value, precision: str = "float32") -> Value:
    """`a @ b`."""
    shape, matrices = product_shape(a.shape, b.shape), (a, b)
    if len(a.shape) == 2 >= len(b.shape) and int8_source(a) and not int8_source(b):  # it has to be the weight
        transposes = (graph.permute(x, range(len(x.shape))[::-1]) for x in (b, a))
        return graph.permute(
            matmul(graph, next(transposes), next(transposes), precision), range(len(shape))[::-1]
        )
    a = a if len(a.shape) > 1 else graph.reshape(a, (1, *a.shape))
    b = b if len(b.shape) > 1 else graph.reshape(b, (*b.shape, 1))
    (*_, rows, depth), (*batch, _, columns) = a.shape, b.shape
    is_shared = all(n == 1 or (not stride and n > 1) for n, stride in zip(batch, b.strides, strict=False))
    count = 1 if is_shared else math.prod(batch)
    if not _suits_a_gemm(a.dtype, count, rows, columns, depth) or depth == 1:
        left = graph.reshape(a, (*a.shape, 1))
        right = graph.reshape(b, (*batch, 1, depth, columns))
        axis = max(len(left.shape), len(right.shape)) - 2
        return graph.reshape(_sum_of_products(graph, left, right, () if depth == 1 else (axis,)), shape)
    if not is_shared:
        return graph.call(MATMUL, a=matrices[0], b=matrices[1], precision=precision)
    if _is_transpose(a, b) or _is_transpose(b, a):
        return graph.call(GRAM, x=a, precision=precision)
    x = graph.expand(a, (*broadcast_shapes([a.shape[:-2], tuple(batch)]), rows, depth))
    for axis in range(len(batch)):
        b = graph.cut(b, axis, range(1))
    weight = graph.permute(graph.reshape(b, (depth, columns)), [1, 0])
    return graph.reshape(graph.call(LINEAR, x=x, weight=weight, precision=precision), shape)


class _Term(NamedTuple):
    """An operand with a distinct label for each axis."""

    value: Value
    labels: tuple[Hashable, ...]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    @property
    def by_stride(self) -> list[Hashable]:
        """From slow to fast: the order in which axes merge without a copy."""
        strides = dict(zip(self.labels, self.value.strides, strict=True))
        return sorted(self.labels, key=lambda label: -abs(example(strides[label])))

    def arranged(self, graph: Graph, axes: Sequence[Labels]) -> Value:
        """With an axis for each list of labels, of which it may lack some."""
        order = [self.labels.index(label) for labels in axes for label in labels if label in self.labels]
        shape = [math.prod(self.sizes.get(label, 1) for label in labels) for labels in axes]
        return graph.reshape(graph.permute(self.value, order), shape)

    def matrices(self, graph: Graph, batch: Labels, rows: Labels, columns: Labels) -> Value:
        """If that takes a copy, the fastest axis stays so."""
        leading = [[label] for label in batch]
        if self.by_stride[-1] not in rows:
            return self.arranged(graph, [*leading, rows, columns])
        return graph.permute(self.arranged(graph, [*leading, columns, rows]), [*range(len(batch)), -1, -2])

    def summed(self, graph: Graph, kept: Collection[Hashable]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        return _Term(_summed(graph, self.value, axes), tuple(label for label in self.labels if label in kept))


def _term(graph: Graph, x: Value, labels: Labels) -> _Term:
    """A repeated label takes the diagonal. Axes of size 1 are dropped, and so broadcast."""
    for label in dict.fromkeys(labels):
        while len(same := [axis for axis, other in enumerate(labels) if other == label][:2]) > 1:
            size, others = x.shape[same[0]], [axis for axis in range(len(labels)) if axis not in same]
            if x.shape[same[1]] != size:
                raise ValueError(
                    f"the axes of subscript {label!r} must be of one size, not of shape {x.shape}"
                )
            same.sort(key=lambda axis: -abs(example(x.strides[axis])))
            square = graph.reshape(
                graph.permute(x, others + same), [*(x.shape[a] for a in others), size * size]
            )
            x, labels = (
                graph.cut(square, -1, slice(None, None, size + 1)),
                [*(labels[a] for a in others), label],
            )
    sizes = {label: n for label, n in zip(labels, x.shape, strict=True) if n != 1}
    return _Term(graph.reshape(x, [*sizes.values()]), tuple(sizes))


def _contract(graph: Graph, a: _Term, b: _Term, later: Labels, precision: str) -> _Term:
    """The sum of their product over the labels that are not needed `later`, whose order it tries to keep."""
    a, b = a.summed(graph, {*later, *b.labels}), b.summed(graph, {*later, *a.labels})
    own = [label for label in later if (label in a.labels) != (label in b.labels)]
    a, b = (
        (b, a) if own and own[-1] in a.labels and not (b.value.constant or int8_source(b.value)) else (a, b)
    )
    sizes, larger = a.sizes | b.sizes, max(a, b, key=lambda term: example(term.value.size))
    batch = [label for label in larger.by_stride if label in a.labels and label in b.labels]
    batch, depth = (
        [label for label in batch if label in later],
        [label for label in batch if label not in later],
    )
    rows, columns = ([label for label in x.by_stride if label in own] for x in (a, b))
    counts = (math.prod(sizes[label] for label in labels) for labels in (batch, rows, columns, depth))
    if depth and _suits_a_gemm(a.value.dtype, *counts):
        left, right = a.matrices(graph, batch, rows, depth), b.matrices(graph, batch, depth, columns)
        labels = *batch, *rows, *columns
        return _Term(graph.reshape(matmul(graph, left, right, precision), [sizes[n] for n in labels]), labels)
    labels = tuple(label for label in dict.fromkeys(later) if label in sizes)
    left, right = (x.arranged(graph, [[label] for label in (*labels, *depth)]) for x in (a, b))
    return _Term(_sum_of_products(graph, left, right, tuple(range(len(labels), len(sizes)))), labels)


def _path(terms: Sequence[_Term], output: Labels, sizes: Mapping[Hashable, int]) -> list[Shape]:
    """Which terms to take out and multiply at each step. Their product joins the others at the end."""
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    numbers = {label: number for number, label in enumerate(sizes)}
    arguments: list[Any] = []
    for term in terms:
        arguments += np.broadcast_to(0, [*map(example, term.value.shape)]), [*map(numbers.get, term.labels)]
    arguments.append([*map(numbers.get, output)])
    search = "optimal" if len(terms) <= 5 else "greedy"
    return np.einsum_path(*arguments, optimize=(search, 1 << 62))[0][1:]


def _sum_over_labels(
    graph: Graph, operands: Sequence[Value], inputs: Sequence[Labels], output: Labels, precision: str
) -> Value:
    terms, sizes = [_term(graph, *pair) for pair in zip(operands, inputs, strict=True)], dict[Hashable, int]()
    for label, n in (pair for term in terms for pair in term.sizes.items()):
        if sizes.setdefault(label, n) != n:
            shapes = " ".join(str(x.shape) for x in operands)
            raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
    for chosen in _path(terms, [label for label in output if label in sizes], sizes):
        product, *factors = (terms.pop(index) for index in sorted(chosen, reverse=True))
        while factors:
            factor = factors.pop()
            needed = [label for term in (*terms, *factors) for label in term.labels if label not in output]
            product = _contract(graph, factor, product, [*needed, *output], precision)
        terms.append(product)
    return terms[0].summed(graph, output).arranged(graph, [[label] for label in output])


def tensordot(
    graph: Graph, a: Value, b: Value, axes: int | Sequence[Sequence[int]], precision: str = "float32"
) -> Value:
    """As NumPy's. `axes` is a count, or a list for each operand."""
    given = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = (
        normalize_axis_tuple(tuple(own), len(x.shape)) for own, x in zip(given, (a, b), strict=True)
    )
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(f"shape-mismatch for sum: axes {left} of shape {a.shape}, and {right} of {b.shape}")
    shared, first = dict(zip(right, left, strict=True)), range(len(a.shape))
    second = [shared.get(axis, len(first) + axis) for axis in range(len(b.shape))]
    output = [label for label in (*first, *second) if label not in left]
    return _sum_over_labels(graph, (a, b), (first, second), output, precision)


def _labels(term: str, rank: int | None, spread: int = 0) -> list[Hashable]:
    """An ellipsis stands for the numbers up to -1: as many as the `rank` leaves, or else `spread`."""
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"subscripts must be letters with at most one ellipsis, not {term!r}")
    before, ellipsis, after = match.groups("")
    spread = spread if rank is None else rank - len(before + after)
    if spread < 0 or (spread and not ellipsis):
        whose = "the output lacks an ellipsis" if rank is None else f"an operand has {rank} axes"
        raise ValueError(f"subscripts {term!r} do not fit: {whose}")
    return [*before, *range(-spread, 0), *after]


def einsum(graph: Graph, subscripts: str, *operands: Value, precision: str = "float32") -> Value:
    """As NumPy's, with the operands multiplied pair by pair in a cheap order."""
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(terms := given.split(",")) != len(operands):
        raise ValueError(f"subscripts {subscripts!r} are for {len(terms)} operands, not {len(operands)}")
    inputs = [_labels(term, len(x.shape)) for term, x in zip(terms, operands, strict=True)]
    spread = max(sum(isinstance(label, int) for label in labels) for labels in inputs)
    once = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    output = _labels(wanted if arrow else f"...{once}", None, spread)
    if len(set(output)) < len(output) or any(isinstance(n, str) and n not in given for n in output):
        raise ValueError(f"output subscripts {wanted!r} must each appear once, and also among the operands'")
    return _sum_over_labels(graph, operands, inputs, output, precision)
