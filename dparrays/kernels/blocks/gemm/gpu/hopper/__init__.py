"""The matrix product on NVIDIA's Hopper GPUs.

`kernel.py` has the loop nest, `arithmetic.py` the split of float32, and `results.py` the epilogue.
`tiling.py` chooses the tiles, and `packing.py` lays out the operands.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

from ......dtypes import HALF_TYPES
from ......lang import Pointer, divisor, offset
from ......lang._hardware import CHUNK_BYTES
from ......lang._hopper import TensorMap
from ......layout import Shape, Tensor, merge_axes
from ......plan import NARROW_INDEX_LIMIT, DeviceInfo, Plan, ceil_div
from ....copy import parameter, plan_copy
from ..product import (
    NO_PADDING,
    POINTWISE,
    Phase,
    Product,
    Tap,
    in_chunks,
    merged_groups,
    operand_type,
    with_alike_strides,
)
from ..unfolding import gains_by_unfolding, unfolded
from .diagonal import PlainSum, PlainTap
from .kernel import Operands, PhaseEntry, Segment, Sizes, product_kernel
from .packing import pack_weights
from .results import QUAD, Results, Storing
from .tiling import Axis, Tiling, Work, choose_tiling, segments

_ROW_AXES, _BOX_AXES = 5, 4  # (group, n, d, h, w); a tensor map has five, with k
_LONGEST_SUM = 1 << 10  # blocks of 32 terms, before the totals drift
_LONGEST_STRIDE = 1 << 36  # in elements; a tensor map's are below 2**40 bytes


def refuse(product: Product, device: DeviceInfo) -> str | None:
    x, weight, y = product.x, product.weight, product.y
    if not device.hopper:
        return "it needs an NVIDIA GPU of compute capability 9.0"
    if "float64" in (x.dtype, y.dtype):
        return "tensor cores take no float64"
    if product.precision == "direct" and not x.dtype == weight.dtype in HALF_TYPES:
        return "it splits float32, which precision='direct' rules out"
    if not x.size or not y.size:
        return "an operand is empty"
    if len(_box_axes(product)) > _BOX_AXES:
        return "groups, a batch and three spatial axes are one axis too many for a tensor map"
    axes = zip(product.windows, product.padding, product.positions, strict=True)
    reaches = [w.reach + abs(padding) + positions * w.down_stride for w, padding, positions in axes]
    if max(*reaches, *x.shape, *y.shape) >= NARROW_INDEX_LIMIT or max(x.strides) >= _LONGEST_STRIDE:
        return "an axis is too long for a tensor map"
    taps = math.prod(
        ceil_div(w.size, w.up_stride // math.gcd(w.up_stride, w.dilation)) for w in product.windows
    )
    if taps * ceil_div(x.shape[5], 32) > _LONGEST_SUM:
        return "its sums would be long enough to drift"
    return None


def _with_merged_rows(product: Product) -> Product:
    """Without a window, rows can be one long axis, which any tile divides without waste."""
    x, y, residual = product.x, product.y, product.residual
    if (product.windows, product.padding, x.shape[:5]) != (
        POINTWISE,
        NO_PADDING,
        y.shape[:5],
    ) or product.lengths:
        return product
    y_rows, x_rows = merge_axes(y.pick([1, 2, 3, 4]), x.pick([1, 2, 3, 4]))

    def merged(tensor: Tensor, rows: Tensor) -> Tensor:
        rows = rows.pick([*[None] * (4 - len(rows.shape)), *range(len(rows.shape))])
        shape = tensor.shape[0], *rows.shape, tensor.shape[5]
        return tensor.view(shape, (tensor.strides[0], *rows.strides, tensor.strides[5]))

    return replace(
        product, x=merged(x, x_rows), y=merged(y, y_rows), residual=residual and merged(residual, y_rows)
    )


def _box_axes(product: Product) -> tuple[Axis, ...]:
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


def _along(tiling: Tiling, numbers: Shape) -> Shape:
    """From one number for each of (group, n, d, h, w), those of the box's axes."""
    return tuple(numbers[axis.of_tensors] for axis in tiling.axes)


def _tensor_map(x: Tensor, tiling: Tiling) -> TensorMap:
    tile, view = tiling.tile, x.pick([*(axis.of_tensors for axis in tiling.axes), 5])
    steps = [
        axis.down_stride if side > 1 else 1 for axis, side in zip(tiling.axes, tiling.patch, strict=True)
    ]
    strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return TensorMap(
        **vars(view.view(view.shape, strides)),
        box=(*tiling.patch, tile.depth),
        steps=(*steps, 1),
        rounds_to_tf32=tile.dtype == "float32" and not tile.split,
    )


def _tables(
    product: Product, phases: list[Phase], tiling: Tiling
) -> tuple[list[PhaseEntry], list[Segment], list[Tap]]:
    """The last is all taps, in the order that the segments count them in."""
    entries: list[PhaseEntry] = []
    found: list[Segment] = []
    taps: list[Tap] = []
    for phase in phases:
        first_segment, first_tap, y = len(found), len(taps), product.y
        for segment in segments(phase.taps, tiling):
            found.append(Segment(_along(tiling, (0, 0, *segment[0].shift)), len(taps), len(segment)))
            taps += segment
        left = [size - first for size, first in zip(y.shape[2:5], phase.first, strict=True)]
        positions = _along(tiling, (*y.shape[:2], *map(ceil_div, left, product.up_stride)))
        entries.append(
            PhaseEntry(
                first_segment,
                len(found),
                first_tap,
                len(taps),
                positions,
                offset(phase.first, y.strides[2:5]),
            )
        )
    return entries, found, taps


def _results(plan: Plan, product: Product, tiling: Tiling, diagonal: bool) -> tuple[Results, Storing]:
    y, (groups, *_, columns) = product.y, product.y.shape
    run = min(CHUNK_BYTES // y.itemsize, tiling.tile.columns // QUAD, 8)
    lanes = next(
        (n for n in (8, 4, 2) if n <= run and all(t.has_vectors(5, n) for t in (y, product.residual or y))), 1
    )
    bias = parameter(plan, product.bias, groups * columns)
    if lanes > 1 and not bias.has_vectors(0, lanes):
        plan_copy(plan, bias, bias := plan.scratch(bias.shape, bias.dtype))
    lengths = product.lengths if product.zero_fill else None
    strides = (
        *y.strides[:2],
        *(stride * up for stride, up in zip(y.strides[2:5], product.up_stride, strict=True)),
    )
    results = Results._make(
        {
            "out": product.output,
            "bias": bias,
            "lengths": lengths or bias,
            "columns": columns,
            "column_stride": y.strides[5],
            "strides": _along(tiling, strides),
            "length_strides": _along(tiling, (0, lengths.strides[0] if lengths else 0, 0, 0, 0)),
            "is_step": _along(tiling, (0, 0, 0, 0, 1)),
        }.values()
    )
    return results, Storing(product.epilogue, run, lanes, has_lengths=lengths is not None, diagonal=diagonal)


def _work_groups(plan: Plan, tiles: int, resident: int, phases: list[Phase], column_tiles: int) -> int:
    """If phases differ in length, as many as let each work-group meet all of them in turn."""
    most, uneven = plan.device.compute_units * resident, len({len(phase.taps) for phase in phases}) > 1
    if tiles <= most or not uneven:
        return min(tiles, most)
    return next(n for n in range(most, 0, -1) if math.gcd(n, len(phases) * column_tiles) == 1)


def _plain_sum(plan: Plan, x: Tensor, weight: Tensor, taps: list[Tap], tiling: Tiling) -> PlainSum:
    entries = [
        PlainTap(_along(tiling, (0, 0, *tap.shift)), offset(tap.cell, weight.strides[5:])) for tap in taps
    ]
    return PlainSum(
        *cast("tuple[Pointer, Pointer]", (x, weight)),
        taps=plan.records(entries),
        inputs=weight.shape[4],
        outputs=divisor(weight.shape[2]),
        extent=_along(tiling, x.shape),
        down_stride=tuple(axis.down_stride for axis in tiling.axes),
        x_strides=_along(tiling, x.strides),
        weight_strides=weight.pick([0, 1, 2, 4]).strides,
    )


def _widened(plan: Plan, product: Product, dtype: str) -> tuple[Product, Tensor]:
    """With a longer k, if it is short, and the weight that goes with that: see `pack_weights`."""
    weight, (merged, count) = product.weight, merged_groups(product)
    if count > 1:
        weight = weight.split(0, weight.shape[0] // count).pick([0, 1, 5, None, 6, 2, 3, 4])
        return merged, replace(weight, shape=(*weight.shape[:3], count, *weight.shape[4:]))
    if gains_by_unfolding(product, dtype):
        return unfolded(plan, product, dtype), weight.flipped([3]).pick([0, None, 4, 3, 5, 1, 2, None])
    return product, weight.pick([0, None, 4, None, 5, 1, 2, 3])


def _plan(plan: Plan, product: Product) -> None:
    dtype = operand_type(plan, product.x, product.weight)
    product, weight = _widened(plan, product, dtype)
    product = _with_merged_rows(replace(product, x=in_chunks(plan, product.x, dtype)))
    phases, split = product.phases(), dtype == "float32" and product.precision != "tf32"
    work = Work(
        axes=_box_axes(product),
        phases=tuple(phases),
        columns=product.y.shape[5],
        depth=product.x.shape[5],
        dtype=dtype,
        split=split,
        result_bytes=product.y.itemsize,
        compute_units=plan.device.compute_units,
    )
    tiling = choose_tiling(work)
    tile, (entries, found, taps) = tiling.tile, _tables(product, phases, tiling)
    results, storing = _results(plan, product, tiling, diagonal=weight.shape[1] > 1)
    panels = pack_weights(plan, weight, taps, tile, storing.run)
    grid = *tiling.grid, len(phases), panels.shape[1]
    sizes = Sizes(
        tiles=math.prod(grid),
        work_groups=_work_groups(plan, math.prod(grid), tile.resident, phases, panels.shape[1]),
        grid=tuple(map(divisor, grid)),
        box=tuple(map(divisor, tiling.box)),
        down_stride=tuple(axis.down_stride for axis in tiling.axes),
        is_group=_along(tiling, (1, 0, 0, 0, 0)),
        blocks=panels.shape[2],
        panel_strides=panels.strides[:4],
        stages=tiling.stages,
        stage_bytes=tiling.stage_bytes,
        patch_bytes=math.prod(tiling.patch) * tile.row_bytes,
        panels_start=tiling.panels_start,
        tap_bytes=tiling.tap_rows * tile.row_bytes,
    )
    plain = _plain_sum(plan, product.x, weight, taps, tiling) if storing.diagonal else ()
    operands = Operands._make(
        (_tensor_map(product.x, tiling), panels, plan.records(entries), plan.records(found), plain)
    )
    plan.launch_groups(
        product_kernel(tile, storing),
        sizes.work_groups,
        operands,
        results,
        sizes=sizes,
        size=tile.items,
        resident=tile.resident,
    )


def plan_product(plan: Plan, product: Product) -> None:
    with with_alike_strides(plan, product) as alike:
        _plan(plan, alike)
