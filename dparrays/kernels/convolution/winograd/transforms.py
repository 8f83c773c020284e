"""Winograd's F(m, r) along one axis, derived from its interpolation points (Cook and Toom's method).

m outputs of r taps take m + r - 1 multiplications, one for each point:

    y = A^T [(G w) * (B^T x)]

A and G evaluate a polynomial at the points, and the rows of B^T are the numerators of Lagrange's basis,
whose denominators go into G. The last point is infinity, where a polynomial has its leading coefficient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .... import language as lang
from ....language import Vec

# The finite points, by the count of all. Pairs of opposite sign share half of their additions. With few
# binary digits, A and B are exact in float32, and these sizes keep the rounding errors lowest.
POINTS = {
    1: (),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1.5, -1.5, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 0.625, -0.625, 1, -1, 2.5),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


class Transform(NamedTuple):
    """F(outputs, taps). F(1, 1) leaves an axis as it is."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


class Transforms(NamedTuple):
    d: Transform
    h: Transform
    w: Transform

    def number(self, point: Sequence[int]) -> int:
        """In C order."""
        return (point[0] * self.h.points + point[1]) * self.w.points + point[2]


def _evaluation(finite: Sequence[float], coefficients: int) -> NDArray[np.float64]:
    return np.array([*([p**k for k in range(coefficients)] for p in finite), np.eye(coefficients)[-1]])


@functools.cache
def weight_matrix(transform: Transform) -> NDArray[np.float64]:
    """G, as (point, tap)."""
    finite = POINTS[transform.points]
    denominators = [*(math.prod(p - q for q in finite if q != p) for p in finite), 1]
    return _evaluation(finite, transform.taps) / np.array(denominators, np.float64)[:, None]


@functools.cache
def input_matrix(transform: Transform) -> NDArray[np.float64]:
    """B^T, as (point, input)."""
    finite = POINTS[transform.points]
    rows = [
        np.polynomial.polynomial.polyfromroots([q for q in finite if q != p]) for p in (*finite, math.inf)
    ]
    return np.array([np.pad(row, (0, transform.points - len(row))) for row in rows])


@functools.cache
def output_matrix(transform: Transform) -> NDArray[np.float64]:
    """A, as (point, output)."""
    return _evaluation(POINTS[transform.points], transform.outputs)


def transposed_output_matrix(transform: Transform) -> NDArray[np.float64]:
    return output_matrix(transform).T


@functools.cache
def error_growth(transform: Transform) -> float:
    """The rounding error of its worst output over that of a plain sum, for independent values."""
    sizes = np.square(weight_matrix(transform)).sum(1) * np.square(input_matrix(transform)).sum(1)
    return math.sqrt((sizes @ np.square(output_matrix(transform))).max() / transform.taps)


def _weighted_sum(terms: Sequence[tuple[float, Vec]]) -> Vec:
    """Of (coefficient, value) pairs, in as few operations as there are further terms."""
    (scale, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * float(scale)
    for scale, value in others:
        if abs(scale) == 1:
            total = total + value if scale == 1 else total - value
        else:
            total = lang.fma(float(scale), value, total)
    return total


def _multiply(matrix: NDArray[np.float64], values: Sequence[Vec]) -> list[Vec]:
    """The rows of opposite points differ only in every second sign, so they share both halves."""

    @functools.cache
    def half(parity: int, coefficients: tuple[float, ...]) -> Vec:
        return _weighted_sum(list(zip(coefficients, values[parity::2], strict=True)))

    def halves(row: NDArray[np.float64]) -> Iterator[tuple[float, Vec]]:
        for parity in (0, 1):
            if (entries := row[parity::2]).any():
                scale = 1.0 if parity == 0 and row[0] == 1 else entries[entries != 0][-1]
                yield scale, half(parity, tuple(entries / scale))

    return [_weighted_sum(list(halves(row))) for row in matrix]


def transform_inputs(transform: Transform, inputs: Sequence[Vec]) -> list[Vec]:
    """B^T x."""
    return _multiply(input_matrix(transform), inputs)


def transform_outputs(transform: Transform, products: Sequence[Vec]) -> list[Vec]:
    """A^T m. Opposite points enter even outputs by their sum, and odd ones by their difference."""
    at = dict(zip(POINTS[transform.points], products, strict=False))
    folded = {p: (v + at[-p], v - at[-p]) if p and -p in at else (v, v) for p, v in at.items() if p >= 0}
    return [
        _weighted_sum(
            [*((p**j, pair[j % 2]) for p, pair in folded.items()), (j == transform.outputs - 1, products[-1])]
        )
        for j in range(transform.outputs)
    ]


def transform_gradients(transform: Transform, gradients: Sequence[Vec]) -> list[Vec]:
    """A g, the transpose of `transform_outputs`."""
    return _multiply(output_matrix(transform), gradients)


def nested(
    apply: Callable[[Transform, Sequence[Vec]], Sequence[Vec]],
    transforms: Sequence[Transform],
    read: Callable[[tuple[int, ...]], Vec],
    sizes: Sequence[int] = (),
    index: tuple[int, ...] = (),
) -> Iterator[tuple[tuple[int, ...], Vec]]:
    """Applies each axis's transform to `read(index)`, and yields the results with their indices.

    Each axis has as many values as points, unless `sizes` says otherwise. Values are read as late as can be,
    and yielded as early, so that few of them leave the registers.
    """
    if len(index) == len(transforms):
        yield (), read(index)
        return
    transform = transforms[len(index)]
    size = sizes[len(index)] if sizes else transform.points
    slices = [dict(nested(apply, transforms, read, sizes, (*index, i))) for i in range(size)]
    for inner in slices[0]:
        for i, value in enumerate(apply(transform, [part[inner] for part in slices])):
            yield (i, *inner), value
