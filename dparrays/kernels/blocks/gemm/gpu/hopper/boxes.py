"""Boxes of positions, which are what the TMA copies, and the patches of x that their taps read.

Taps along a box's slowest axis read boxes that overlap. So one copy with a halo serves them all, and each
tap's rows start further down in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ......language._hopper import LONGEST_BOX, LONGEST_BOX_STEP
from ......layout import Shape, Tensor, TensorMap, merge_axes
from ......planning.plan import NARROW_INDEX_LIMIT, DeviceInfo, ceil_div
from ..product import NO_PADDING, POINTWISE, Product, Tap

GROUP, FIRST_SPATIAL, LAST_SPATIAL = 0, 2, 4  # among the axes of a product's x and y
_ROW_AXES, _BOX_AXES = 5, 4  # (group, n, d, h, w); a tensor map has five, with k
_LONGEST_STRIDE = 1 << 36  # in elements; a tensor map's are below 2**40 bytes


class Axis(NamedTuple):
    """One of the four along which rows are cut into boxes."""

    of_tensors: int
    positions: int
    down_stride: int = 1


class Halo(NamedTuple):
    """Up to `taps` taps, `spacing` positions apart along the box's first axis, share one copy of x."""

    taps: int = 1
    spacing: int = 0

    @property
    def extra(self) -> int:
        return (self.taps - 1) * self.spacing


class Boxes(NamedTuple):
    axes: tuple[Axis, ...]  # from the slowest among a box's rows to the fastest
    box: Shape
    halo: Halo

    @property
    def grid(self) -> Shape:
        return tuple(ceil_div(axis.positions, size) for axis, size in zip(self.axes, self.box, strict=True))

    @property
    def patch(self) -> Shape:
        """The box of x that a stage holds."""
        return (self.box[0] + self.halo.extra, *self.box[1:])

    @property
    def tap_rows(self) -> int:
        """Within a patch, from one tap's first row to the next one's."""
        return self.halo.spacing * math.prod(self.box[1:])

    @property
    def down_stride(self) -> Shape:
        return tuple(axis.down_stride for axis in self.axes)

    def along(self, numbers: Shape) -> Shape:
        """From one number for each of (group, n, d, h, w), those of the box's axes."""
        return tuple(numbers[axis.of_tensors] for axis in self.axes)

    def tensor_map(self, x: Tensor, depth: int, rounds_to_tf32: bool = False) -> TensorMap:
        """For copies of a patch, with `depth` elements in each row."""
        view = x.pick([*(axis.of_tensors for axis in self.axes), 5])
        steps = [stride if side > 1 else 1 for stride, side in zip(self.down_stride, self.patch, strict=True)]
        strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
        fields = vars(view.view(view.shape, strides))
        return TensorMap(**fields, box=(*self.patch, depth), steps=(*steps, 1), rounds_to_tf32=rounds_to_tf32)


def refuse_maps(product: Product, device: DeviceInfo) -> str | None:
    x, y = product.x, product.y
    if not device.hopper:
        return "it needs an NVIDIA GPU of compute capability 9.0"
    if not x.size or not y.size:
        return "an operand is empty"
    if len(box_axes(product)) > _BOX_AXES:
        return "groups, a batch and three spatial axes are one axis too many for a tensor map"
    axes = zip(product.windows, product.padding, product.positions, strict=True)
    reaches = [w.reach + abs(padding) + positions * w.down_stride for w, padding, positions in axes]
    if (
        max(*reaches, *x.shape, *y.shape) >= NARROW_INDEX_LIMIT
        or max(*x.strides, *y.strides) >= _LONGEST_STRIDE
    ):
        return "an axis is too long for a tensor map"
    return None


def with_merged_rows(product: Product) -> Product:
    """Without a window, rows can be one long axis, which any tile divides without waste."""
    x, y, residual = product.x, product.y, product.residual
    if (product.windows, product.padding, x.shape[:5]) != (POINTWISE, NO_PADDING, y.shape[:5]):
        return product
    y_rows, x_rows, residual_rows = merge_axes(*(t.pick([1, 2, 3, 4]) for t in (y, x, residual or y)))

    def merged(tensor: Tensor, rows: Tensor) -> Tensor:
        rows = rows.pick([*[None] * (4 - len(rows.shape)), *range(len(rows.shape))])
        shape = tensor.shape[0], *rows.shape, tensor.shape[5]
        return tensor.view(shape, (tensor.strides[0], *rows.strides, tensor.strides[5]))

    return replace(
        product,
        x=merged(x, x_rows),
        y=merged(y, y_rows),
        residual=residual and merged(residual, residual_rows),
    )


def box_axes(product: Product) -> tuple[Axis, ...]:
    """All but the first one that plays no part, if there is one."""
    positions, down = (*product.y.shape[:2], *product.positions), (1, 1, *product.down_stride)
    plain = (
        True,
        True,
        *(
            w.size == w.up_stride == 1 and not p
            for w, p in zip(product.windows, product.padding, strict=True)
        ),
    )
    spare = next((a for a in range(_ROW_AXES) if plain[a] and product.x.shape[a] == positions[a] == 1), None)
    return tuple(Axis(axis, positions[axis], down[axis]) for axis in range(_ROW_AXES) if axis != spare)


def lines(taps: Sequence[Tap], axis: Axis) -> list[list[Tap]]:
    """The taps in sets that differ only by whole positions along the axis, each in rising order."""
    along, found = axis.of_tensors - FIRST_SPATIAL, dict[Shape, list[Tap]]()
    for tap in sorted(taps, key=lambda tap: tap.shift):
        key = tuple(shift % axis.down_stride if i == along else shift for i, shift in enumerate(tap.shift))
        found.setdefault(key, []).append(tap)
    return list(found.values())


def halos(axes: tuple[Axis, ...], phases: Sequence[Sequence[Tap]]) -> Iterator[tuple[tuple[Axis, ...], Halo]]:
    """None at first. Then for each axis along which taps line up: that axis as the slowest, and its halo."""
    yield axes, Halo()
    for axis in axes:
        longest = max((line for taps in phases for line in lines(taps, axis)), key=len)
        if len(longest) > 1 and axis.down_stride <= LONGEST_BOX_STEP:
            first, second = (tap.shift[axis.of_tensors - FIRST_SPATIAL] for tap in longest[:2])
            order = (axis, *(other for other in axes if other != axis))
            yield order, Halo(len(longest), (second - first) // axis.down_stride)


def longest_side(axis: Axis, halo: int = 0) -> int:
    if axis.of_tensors == GROUP or axis.down_stride > LONGEST_BOX_STEP:
        return 1
    return min(axis.positions, LONGEST_BOX // axis.down_stride - halo)


def sides(axis: Axis, most: int) -> list[int]:
    """Those that divide the axis, powers of two, and the longest."""
    return [n for n in range(1, most + 1) if n == most or axis.positions % n == 0 or n & (n - 1) == 0]
