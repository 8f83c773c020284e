"""Copies between any two views, and the repacking that lets tuned kernels assume dense arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ....dtypes import IMAGE_TYPES
from ....layout import CHANNELS_FIRST, CHANNELS_LAST, Shape, Tensor, memory_order, merge_axes
from ....planning.plan import Plan
from ..fused import plan_converting
from . import cpu, gpu


def plan_copy(plan: Plan, x: Tensor, y: Tensor) -> None:
    if not y.size:
        return
    backwards = [axis for axis, stride in enumerate(y.strides) if stride < 0]
    y, x = merge_axes(y.flipped(backwards), x.flipped(backwards))
    turns = y.strides[-1:] == (1,) and x.strides[-1] != 1 and x.strides.count(1) == 1
    if turns and x.dtype in IMAGE_TYPES and y.dtype in IMAGE_TYPES:  # which reals hold exactly
        (gpu if plan.for_gpu else cpu).plan_transposition(plan, x, y)
    else:
        plan_converting(plan, x, y)


def packed(plan: Plan, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """The tensor if it is dense in this order, and otherwise a copy that is."""
    if tensor.is_dense(order):
        return tensor
    copy = plan.scratch(tensor.shape, tensor.dtype, order)
    plan_copy(plan, tensor, copy)
    return copy


@contextmanager
def packed_result(plan: Plan, tensor: Tensor, order: Sequence[int] | None = None) -> Iterator[Tensor]:
    """Dense memory for the launches inside the block, from which `tensor` is then filled."""
    if tensor.is_dense(order):
        yield tensor
        return
    copy = plan.scratch(tensor.shape, tensor.dtype, order)
    yield copy
    plan_copy(plan, copy, tensor)


def parameter(plan: Plan, tensor: Tensor | None, size: int, default: float = 0.0) -> Tensor:
    """A dense vector. An absent one becomes a table, which spares compiling a kernel without it."""
    return packed(plan, tensor) if tensor else plan.table_of(np.full, size, default, dtype=plan.real)


def image_order(image: Tensor) -> Shape:
    """The nearer of the two orders that tuned kernels work in."""
    fastest = [axis for axis in memory_order(image) if image.shape[axis] > 1][-1:]
    return CHANNELS_LAST if fastest == [1] else CHANNELS_FIRST


def with_unit_stride(plan: Plan, image: Tensor) -> tuple[Tensor, bool]:
    """The image or a copy with adjacent channels or adjacent pixels along w, and whether it is channels."""
    order = image_order(image)
    if image.strides[order[-1]] != 1 and image.shape[order[-1]] > 1:
        image = packed(plan, image, order)
    return image, order == CHANNELS_LAST
