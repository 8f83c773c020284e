"""Brings host arrays within a device's reach."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import DESCRIBERS, Frozen, host_bits
from ..backends.place import Place, Spec
from ..layout import Tensor, dense_strides, memory_order


def reachable(array: Any, place: Place) -> tuple[Any, int, Spec]:
    """The array or a copy that kernels can read, with its address and spec."""
    address, spec = DESCRIBERS[type(array)](array)  # type: ignore[misc]
    if spec.place and spec.place.device != place.device:
        raise ValueError(
            f"arrays must share one device and queue, but one is on {place.label} and one on "
            f"{spec.place.label}; move one with dparrays.asarray"
        )
    if spec.place or (spec.regular and place.reads_host_memory):
        return array, address, spec
    host = host_bits(array)
    order = (
        range(host.ndim)
        if isinstance(array, Frozen)
        else memory_order(Tensor("", spec.dtype, spec.shape, spec.strides))
    )
    memory, address = place.upload(
        np.require(host.transpose(order), host.dtype.newbyteorder("="), ["C", "A"])
    )
    return (
        memory,
        address,
        spec._replace(strides=dense_strides(spec.shape, order), aligned=not address & 15, writable=False),
    )
