"""An epilogue between any two views: one work item for each element."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ....language import Array, Kernel, NdItem, Pointer, kernel, offset, unravel
from ....layout import Shape, Tensor, merge_axes
from ....planning.plan import Plan
from ..epilogue import Epilogue, Output, apart, finisher, output

RANK = 5  # views are padded to this many axes, so that they share compiled code


def padded(tensor: Tensor, rank: int = RANK) -> Tensor:
    return tensor.pick([*[None] * (rank - len(tensor.shape)), *range(len(tensor.shape))])


class _Strided(NamedTuple):
    total: int
    shape: Shape
    x: Shape
    residual: Shape
    y: Shape


@functools.cache
def _element_kernel(epilogue: Epilogue) -> Kernel:
    finish = finisher(epilogue)

    @kernel
    def elementwise(item: NdItem, x: Pointer, out: Output, s: _Strided) -> None:
        for i in range(item.get_global_id(0), s.total, item.get_global_range(0)):
            at = unravel(i, s.shape)
            finish(x[offset(at, s.x)], apart(out, offset(at, s.y), offset(at, s.residual)))

    return elementwise


def plan_elements(
    plan: Plan,
    x: Tensor,
    y: Tensor,
    residual: Tensor | None,
    epilogue: Epilogue,
    scalars: tuple[float, ...] = (),
) -> None:
    """One work item for each element."""
    y, x, addend = map(padded, merge_axes(y, x, residual or y))
    sizes = _Strided(y.size, y.shape, x.strides, addend.strides, y.strides)
    plan.launch_items(_element_kernel(epilogue), y.size, x, output(y, addend, scalars), sizes=sizes)


@kernel
def copy_indices(item: NdItem, source: Array, target: Array) -> None:
    for index in range(item.get_global_id(0), source.size, item.get_global_range(0)):
        at = unravel(index, source.shape)
        target[at] = source[at]


def plan_indices(plan: Plan, x: Tensor, y: Tensor) -> None:
    """A copy of whole numbers, which an epilogue would take through reals."""
    plan.launch_items(copy_indices, y.size, padded(x).array(), sizes=padded(y).array())
