"""Sorts and Fourier transforms on a CPU: NumPy's own, on blocks of lines that several threads share.

NumPy would use one core, and take fresh pages for each axis. The blocks do not depend on the threads.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..backends import pool
from ..dtypes import type_name
from ..layout import Tensor, dense_strides
from ..planning import threads

_BLOCK = 1 << 16  # elements: NumPy plans each call anew, so smaller ones are slower
_MOST_THREADS = 16  # beyond these, they wait for Python's lock
_TRANSFORM = re.compile(r"fft\.(i?)(r?)fft([2n]?)")
_helpers = functools.cache(lambda: ThreadPoolExecutor(_MOST_THREADS - 1, "dparrays"))


def _along(step: Callable[[Any, Any], object], a: Any, out: Any, axis: int) -> None:
    """`step` fills a block of `out` from that of `a`, with all of this axis."""
    across = max((at for at in range(a.ndim) if at != axis % a.ndim), key=a.shape.__getitem__)
    count = min(a.shape[across], 1 << math.ceil(math.log2(max(a.size / _BLOCK, 1))))
    blocks = [*zip(*(np.array_split(x, count, across) for x in (a, out)), strict=True)]
    left = iter(blocks)

    def work() -> None:
        with np.errstate(all="ignore"):
            for block in left:
                step(*block)

    helping = list[Any]()
    with contextlib.suppress(RuntimeError):  # Python is exiting
        helping.extend(
            _helpers().submit(work) for _ in range(min(threads.allowed(), _MOST_THREADS, count) - 1)
        )
    try:
        work()
    finally:  # the memory must outlive them
        for helper in helping:
            if not helper.cancel():
                helper.result()


def _sort(name: str, result: Tensor, a: Any, axis: int | None = -1, *args: Any, **kwargs: Any) -> Any:
    function = getattr(np, name)
    if axis is None:
        return function(a, axis, *args, **kwargs)
    out = pool.host_array(result.shape, result.strides, result.dtype)[0]
    _along(lambda x, y: np.copyto(y, function(x, axis, *args, **kwargs)), a, out, axis)
    return out


def _transform(
    inverse: str,
    real: str,
    result: Tensor,
    a: Any,
    s: Any = None,
    axes: Sequence[int] | None = None,
    norm: Any = None,
) -> Any:
    """One axis at a time, in NumPy's order. The last of `axes` is the real one."""
    axes = range(-len(a.shape if s is None else s), 0) if axes is None else axes
    passes = [
        (f"{inverse}fft", *pair) for pair in zip([None] * len(axes) if s is None else s, axes, strict=True)
    ]
    if not axes or len({axis % a.ndim for axis in axes}) < len(axes):
        return getattr(np.fft, f"{inverse}{real}fftn")(a, s, axes, norm)
    passes[-1] = (f"{inverse}{real}fft", *passes[-1][1:])
    out, y = pool.host_array(result.shape, result.strides, result.dtype)[0], a
    for name, given, axis in passes if inverse and real else passes[::-1]:
        x, shape, n = y, [*y.shape], y.shape[axis] if given == -1 else given
        shape[axis], dtype = out.shape[axis], out.dtype if name == "irfft" else np.result_type(out.dtype, 1j)
        is_final = (tuple(shape), dtype) == (out.shape, out.dtype)
        y = out if is_final else pool.host_array(tuple(shape), dense_strides(shape), type_name(dtype))[0]
        _along(_into(name, n, axis, norm), x, y, axis)
    return out


def _into(name: str, *options: Any) -> Callable[[Any, Any], object]:
    return lambda x, y: getattr(np.fft, name)(x, *options, out=y)


def in_blocks(name: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> Callable[..., Any] | None:
    """What stands for NumPy's function of this name in a call with such arrays, if anything does."""
    if len(operands) != 1 or len(operands[0].shape) < 2 or operands[0].size < _BLOCK or not results:
        return None
    if name in ("sort", "argsort"):
        return functools.partial(_sort, name, results[0])
    if not (match := _TRANSFORM.fullmatch(name)):
        return None
    transform = functools.partial(_transform, match[1], match[2], results[0])
    if match[3]:
        usual = (-2, -1) if match[3] == "2" else None
        return lambda a, s=None, axes=usual, norm=None: transform(a, s, axes, norm)
    return lambda a, n=None, axis=-1, norm=None: transform(a, [n], [axis], norm)
