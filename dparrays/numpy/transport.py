"""Where arrays lie: whether they overlap, and bringing host arrays within a device's reach."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..arrays import host_bits
from ..backends.place import Memory, Place, Spec, host_view
from ..layout import Shape, Tensor, dense_strides, memory_order

_MOST_WORK: Any = 100_000  # for NumPy's search for a shared element, after which one is assumed


@functools.lru_cache(maxsize=1024)
def share_elements(a: Tensor, b: Tensor, distance: int) -> bool:
    """If `b` starts so many bytes after `a`. NumPy only compares addresses, so these need not be real."""
    first, second = (
        host_view((1 << 50) + skip, Spec(f"V{x.itemsize}", x.shape, x.strides, None, aligned=False))
        for x, skip in ((a, 0), (b, distance))
    )
    try:
        return np.shares_memory(first, second, _MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def is_reachable(spec: Spec, place: Place) -> bool:
    """Whether kernels can read the array where it is."""
    if spec.place and spec.place.device != place.device:
        raise ValueError(
            f"arrays must share one device and queue, but one is on {place.label} and one on "
            f"{spec.place.label}; move one with dparrays.asarray"
        )
    return bool(spec.place or (spec.regular and place.reads_host_memory))


def _order(spec: Spec) -> Shape:
    return memory_order(Tensor("", spec.dtype, spec.shape, spec.strides))


def moved_strides(spec: Spec) -> Shape:
    return dense_strides(spec.shape, _order(spec))


def moved(array: Any, spec: Spec, place: Place) -> Memory:
    """A copy that kernels can read."""
    host = host_bits(array)
    return place.upload(np.require(host.transpose(_order(spec)), host.dtype.newbyteorder("="), ["C", "A"]))
