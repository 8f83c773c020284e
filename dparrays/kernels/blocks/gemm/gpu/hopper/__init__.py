"""The matrix product on NVIDIA's Hopper GPUs.

`kernel.py` has the loop nest, `arithmetic.py` the split of float32, and `results.py` the epilogue.
`tiling.py` chooses the tiles, and `packing.py` lays out the weights. Products that would leave a tile empty
change their form first: see `diagonal.py` (small groups), `../unfolding.py` (few inputs), `folding.py`
(few outputs in many phases) and `../ragged.py` (sequences of many lengths).
"""

from __future__ import annotations

import math
import operator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from ......dtypes import HALF_TYPES
from ......lang import divisor, offset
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
from ..ragged import in_listed_order, list_rows
from ..unfolding import gains_by_unfolding, unfolded
from .diagonal import PlainSum, PlainTap
from .folding import Folding, folded
from .kernel import Operands, PhaseEntry, Segment, Sizes, product_kernel
from .packing import pack_weights
from .results import QUAD, Folded, Listed, Results, Storing
from .tiling import Axis, Tiling, Work, choose_tiling, segments

_ROW_AXES, _BOX_AXES = 5, 4  # (group, n, d, h, w); a tensor map has five, with k
_LONGEST_SUM = 1 << 10  # blocks of 32 terms, before the totals drift
_LONGEST_STRIDE = 1 << 36  # in elements; a tensor map's are below 2**40 bytes


class _Form(NamedTuple):
    """A product as the kernel takes it."""

    product: Product
    weight: Tensor  # as `pack_weights` takes it
    folding: Folding | None = None
    listed: Tensor | None = None  # see `ragged.list_rows`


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


def _lanes(product: Product, run: int, folding: Folding | None) -> tuple[int, bool]:
    """Of one access to y, and whether they are phases."""
    axis, run = (4, math.gcd(run, folding.run)) if folding and product.y.strides[5] != 1 else (5, run)
    tensors = product.y, product.residual or product.y
    lanes = next((n for n in (8, 4, 2) if n <= run and all(t.has_vectors(axis, n) for t in tensors)), 1)
    return lanes, axis == 4 and lanes > 1


def _results(plan: Plan, given: Product, form: _Form, tiling: Tiling) -> tuple[Results, Storing]:
    y, channels, folding = form.product.y, given.y.shape[5], form.folding
    run = min(CHUNK_BYTES // y.itemsize, tiling.tile.columns // QUAD, 8)
    lanes, are_phases = _lanes(given, run, folding)
    bias = parameter(plan, given.bias, y.shape[0] * channels).reshaped((y.shape[0] * channels,))
    if lanes > 1 and not are_phases and not bias.has_vectors(0, lanes):
        plan_copy(plan, bias, bias := plan.scratch(bias.shape, bias.dtype))

    def row_strides(t: Tensor) -> Shape:
        return _along(tiling, (*t.strides[:2], *map(operator.mul, t.strides[2:5], form.product.up_stride)))

    results = Results(
        out=given.output,
        bias=bias,
        channels=channels,
        columns=y.shape[5],
        column_stride=y.strides[5],
        strides=row_strides(y),
        residual_strides=row_strides(form.product.residual or y),
        folded=(),
        listed=(),
    )
    if folding:
        first, last = (
            _along(tiling, (-1, -1, *bits)) for bits in (folding.first_phases, folding.last_phases)
        )
        results = results._replace(folded=Folded(plan.records(folding.columns), first, last))
    if form.listed:
        listed = Listed(
            rows=form.listed,
            count=y.shape[4],
            is_row=_along(tiling, (0, 0, 0, 0, 1)),
            steps=divisor(given.y.shape[4]),
            strides=given.y.pick([1, 4]).strides,
            zero_fill=int(given.zero_fill),
        )
        results = results._replace(listed=listed)
    return results, Storing(given.epilogue, run, lanes, are_phases, diagonal=form.weight.shape[1] > 1)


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
        x=x,
        weight=weight,
        taps=plan.records(entries),
        inputs=weight.shape[4],
        outputs=divisor(weight.shape[2]),
        extent=_along(tiling, x.shape),
        down_stride=tuple(axis.down_stride for axis in tiling.axes),
        x_strides=_along(tiling, x.strides),
        weight_strides=weight.pick([0, 1, 2, 4]).strides,
    )


def _formed(plan: Plan, product: Product, dtype: str) -> tuple[Product, _Form]:
    """The product with any small groups merged, and the form in which it fills tiles best."""

    def plain(weight: Tensor) -> Tensor:
        return weight.pick([0, None, 4, None, 5, 1, 2, 3])

    weight, (merged, count) = product.weight, merged_groups(product)
    if product.lengths:
        listed = list_rows(plan, product.lengths, product.y.shape[4])
        x, y = in_listed_order(plan, in_chunks(plan, product.x, dtype), listed), product.y
        y = y.view((*x.shape[:5], y.shape[5]), (y.strides[0], 0, 0, 0, 0, y.strides[5]))
        return product, _Form(replace(product, x=x, y=y), plain(weight), listed=listed)
    if count > 1:
        weight = weight.split(0, weight.shape[0] // count).pick([0, 1, 5, None, 6, 2, 3, 4])
        return merged, _Form(merged, replace(weight, shape=(*weight.shape[:3], count, *weight.shape[4:])))
    if folding := folded(product):
        return product, _Form(folding.product, plain(folding.product.weight), folding)
    if gains_by_unfolding(product, dtype):
        weight = weight.flipped([3]).pick([0, None, 4, 3, 5, 1, 2, None])
        return product, _Form(unfolded(plan, product, dtype), weight)
    return product, _Form(product, plain(weight))


def _plan(plan: Plan, given: Product) -> None:
    dtype = operand_type(plan, given.x, given.weight)
    given, form = _formed(plan, given, dtype)
    product = replace(form.product, x=in_chunks(plan, form.product.x, dtype))
    product = product if form.folding or form.listed else _with_merged_rows(product)
    form, weight = form._replace(product=product), form.weight
    phases, split = product.phases(), dtype == "float32" and product.precision != "tf32"
    work = Work(
        axes=_box_axes(product),
        phases=tuple(phases),
        columns=product.y.shape[5],
        depth=product.x.shape[5],
        dtype=dtype,
        split=split,
        result_bytes=product.y.itemsize,
        scattered=product.y.strides[5] != 1 and product.y.shape[5] > 1,
        compute_units=plan.device.compute_units,
    )
    tiling = choose_tiling(work)
    tile, (entries, found, taps) = tiling.tile, _tables(product, phases, tiling)
    results, storing = _results(plan, given, form, tiling)
    panels = pack_weights(plan, weight, form.folding and form.folding.weights, taps, tile, storing.run)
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
    """A residual's rows may lie anywhere, and so be broadcast, unless there are phases."""
    in_place = (
        product.up_stride == (1, 1, 1) and (product.residual or product.y).strides[5] == product.y.strides[5]
    )
    with nullcontext(product) if in_place else with_alike_strides(plan, product) as alike:
        _plan(plan, alike)
