"""The memory order that NumPy gives a result, which decides whether a later reshape is a view or a copy.

NumPy has a rule for each function, so it is asked: the function runs on miniatures of its operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..layout import Shape, Tensor, dense_strides, memory_order


def iterated(*operands: Any) -> Any:
    """An array as a ufunc would make it."""
    return np.nditer([*operands, None], ["zerosize_ok"]).operands[-1]


def result_order(function: Callable[..., Any], operands: Sequence[Tensor], **options: Any) -> Shape | None:
    """Of `function(*operands, **options)`, or None for C's."""
    layouts = tuple([(x.shape, x.strides) for x in operands])
    return _result_order(function, layouts, tuple(options.items()))


@functools.lru_cache(maxsize=1024)
def _result_order(
    function: Callable[..., Any], layouts: tuple[tuple[Shape, Shape], ...], options: tuple[Any, ...]
) -> Shape | None:
    if any(0 in shape for shape, _ in layouts) or all(dense_strides(x[0]) == x[1] for x in layouts):
        return None
    result = np.asarray(function(*(_miniature(*layout) for layout in layouts), **dict(options)))
    return memory_order(Tensor("", "float32", result.shape, result.strides))


def _miniature(shape: Shape, strides: Shape) -> Any:
    """At most two elements along each axis, in the same order, and with gaps where the array has them."""
    small, step, gapless = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if shape[axis] > 1 and strides[axis]:
            small[axis] = step + (strides[axis] != gapless)
            step, gapless = 2 * small[axis], abs(strides[axis]) * shape[axis]
    sizes = [1 + (n > 1) for n in shape]
    return np.lib.stride_tricks.as_strided(np.zeros(step, np.float32), sizes, [4 * n for n in small])
