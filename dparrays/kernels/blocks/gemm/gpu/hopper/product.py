"""Plans a `Product` for `kernel.py`."""

from __future__ import annotations

import math
import operator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from ...... import language as lang
from ......dtypes import HALF_TYPES
from ......language._hardware import CHUNK_BYTES
from ......layout import Shape, Tensor
from ......planning.plan import DeviceInfo, Plan, ceil_div
from ....copy import parameter, plan_copy
from ....padding import reads_padding
from ..product import Phase, Product, Tap, in_chunks, merged_groups, operand_type, with_alike_strides
from ..ragged import Listing, absent_steps, list_rows
from ..unfolding import gains_by_unfolding, unfolded
from .boxes import Boxes, box_axes, refuse_maps, with_merged_rows
from .fallback import has_nested_axes, plan_fallback
from .folding import Folding, folded
from .kernel import Operands, PhaseEntry, Segment, Sizes, product_kernel
from .packing import pack_weights
from .results import QUAD, Folded, Listed, Results, Storing
from .ring import Stages
from .tiling import Tiling, Work, choose_tiling, segments

_LONGEST_SUM = 1 << 10  # blocks of 32 terms, before the totals drift


class _Form(NamedTuple):
    """A product as the kernel takes it."""

    product: Product
    weight: Tensor  # (group, outer and inner column, outer and inner k, d, h, w), for `pack_weights`
    folding: Folding | None = None
    listed: Listing | None = None
    pitch: int = 0  # of the weight's outer k, if x has spare channels between


def refuse(product: Product, device: DeviceInfo) -> str | None:
    x, weight, y = product.x, product.weight, product.y
    if refusal := refuse_maps(product, device):
        return refusal
    if "float64" in (x.dtype, y.dtype):
        return "tensor cores take no float64"
    if product.precision == "direct" and not x.dtype == weight.dtype in HALF_TYPES:
        return "it splits float32, which precision='direct' rules out"
    if not has_nested_axes(y):
        return "the result's axes are interleaved in memory"
    taps = math.prod(window.phase_size for window in product.windows)
    if taps * ceil_div(x.shape[5], 32) > _LONGEST_SUM:
        return "its sums would be long enough to drift"
    return None


def _tables(
    product: Product, phases: list[Phase], boxes: Boxes
) -> tuple[list[PhaseEntry], list[Segment], list[Tap]]:
    """The last is all taps, in the order that the segments count them in."""
    entries: list[PhaseEntry] = []
    found: list[Segment] = []
    taps: list[Tap] = []
    for phase in phases:
        first_segment, y = len(found), product.y
        for segment in segments(phase.taps, boxes.axes[0], boxes.halo):
            found.append(Segment(boxes.along((0, 0, *segment[0].shift)), len(taps), len(segment)))
            taps += segment
        left = [size - first for size, first in zip(y.shape[2:5], phase.first, strict=True)]
        positions = boxes.along((*y.shape[:2], *map(ceil_div, left, product.up_stride)))
        start = lang.offset(phase.first, y.strides[2:5])
        entries.append(PhaseEntry(first_segment, len(found), positions, start))
    return entries, found, taps


def _lanes(product: Product, run: int, folding: Folding | None) -> tuple[int, bool]:
    """Of one access to y, and whether they are phases."""
    axis, run = (4, math.gcd(run, folding.run)) if folding and product.y.strides[5] != 1 else (5, run)
    tensors = product.y, product.residual or product.y
    lanes = next((n for n in (8, 4, 2) if n <= run and all(t.has_vectors(axis, n) for t in tensors)), 1)
    return lanes, axis == 4 and lanes > 1


def _results(plan: Plan, given: Product, form: _Form, tiling: Tiling, zeros: str) -> tuple[Results, Storing]:
    y, channels, folding, boxes = form.product.y, given.y.shape[5], form.folding, tiling.boxes
    lanes, are_phases = _lanes(
        given, math.gcd(CHUNK_BYTES // y.itemsize, tiling.tile.columns // QUAD), folding
    )
    bias = parameter(plan, given.bias, y.shape[0] * channels).reshaped((y.shape[0] * channels,))
    if lanes > 1 and not are_phases and not bias.has_vectors(0, lanes):
        plan_copy(plan, bias, bias := plan.scratch(bias.shape, bias.dtype))

    def row_strides(t: Tensor) -> Shape:
        return boxes.along((*t.strides[:2], *map(operator.mul, t.strides[2:5], form.product.up_stride)))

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
        first, last = (boxes.along((-1, -1, *bits)) for bits in (folding.first_phases, folding.last_phases))
        results = results._replace(folded=Folded(plan.records(folding.columns), first, last))
    if form.listed:
        listed = Listed(
            rows=form.listed.rows,
            present=form.listed.present,
            is_row=boxes.along((0, 0, 0, 0, 1)),
            steps=lang.divisor(given.y.shape[4]),
            strides=given.y.pick([1, 4]).strides,
        )
        results = results._replace(listed=listed)
    return results, Storing(given.epilogue, lanes, are_phases, zeros, given.paired)


def _work_groups(plan: Plan, tiles: int, resident: int, phases: list[Phase], column_tiles: int) -> int:
    """If phases differ in length, as many as let each work-group meet all of them in turn."""
    most, uneven = plan.device.compute_units * resident, len({len(phase.taps) for phase in phases}) > 1
    if tiles <= most or not uneven:
        return min(tiles, most)
    return next(n for n in range(most, 0, -1) if math.gcd(n, len(phases) * column_tiles) == 1)


def _formed(plan: Plan, product: Product, dtype: str) -> tuple[Product, _Form]:
    """The product with any small groups merged, and the form in which it fills tiles best."""

    def plain(weight: Tensor) -> Tensor:
        return weight.pick([0, None, 4, None, 5, 1, 2, 3])

    weight, (merged, count) = product.weight, merged_groups(product)
    if product.lengths:
        listed = list_rows(plan, replace(product, x=in_chunks(plan, product.x, dtype)), copies=True)
        y = product.y
        y = y.view((*listed.x.shape[:5], y.shape[5]), (y.strides[0], 0, 0, 0, 0, y.strides[5]))
        return product, _Form(replace(product, x=listed.x, y=y), plain(weight), listed=listed)
    if count > 1:  # the outer column and k are both a group's number among the merged ones
        weight = weight.split(0, weight.shape[0] // count).pick([0, 1, 5, None, 6, 2, 3, 4])
        return merged, _Form(merged, replace(weight, shape=(*weight.shape[:3], count, *weight.shape[4:])))
    if folding := folded(product):
        return product, _Form(folding.product, plain(folding.product.weight), folding)
    if gains_by_unfolding(product, dtype):  # the taps along w become the outer k
        weight = weight.flipped([3]).pick([0, None, 4, 3, 5, 1, 2, None])
        unfolding, pitch = unfolded(plan, product, dtype, whole=False)
        return product, _Form(unfolding, weight, pitch=pitch)
    return product, _Form(product, plain(weight))


def _plan(plan: Plan, given: Product) -> None:
    dtype, conv = operand_type(plan, given, given.weight), given.as_convolution()
    given, form = _formed(plan, given, dtype)
    zeros = "groups" if form.weight.shape[1] > 1 else "padding" if reads_padding(conv) else ""
    product = replace(form.product, x=in_chunks(plan, form.product.x, dtype, whole=False))
    product = product if form.folding or form.listed else with_merged_rows(product)
    form, weight = form._replace(product=product), form.weight
    phases, split = product.phases(), dtype == "float32" and product.precision not in ("tf32", "half")
    work = Work(
        axes=box_axes(product),
        phases=tuple(phases),
        columns=product.y.shape[5],
        depth=product.x.shape[5],
        row_stride=product.x.strides[4] * product.x.itemsize,
        dtype=dtype,
        split=split,
        result_bytes=product.y.itemsize,
        scattered=product.y.strides[5] != 1 and product.y.shape[5] > 1,
        compute_units=plan.device.compute_units,
    )
    tiling = choose_tiling(work)
    tile, boxes = tiling
    entries, found, taps = _tables(product, phases, boxes)
    results, storing = _results(plan, given, form, tiling, zeros)
    starts = form.folding and tuple(form.folding.weights)
    panels = plan.for_any_size(
        pack_weights, weight, starts, form.pitch, tuple(taps), tile, storing.run, given.scales
    )
    grid = *boxes.grid, len(phases), panels.shape[1]
    sizes = Sizes(
        tiles=math.prod(grid),
        work_groups=_work_groups(plan, math.prod(grid), tile.resident, phases, panels.shape[1]),
        grid=tuple(map(lang.divisor, grid)),
        box=tuple(map(lang.divisor, boxes.box)),
        down_stride=boxes.down_stride,
        is_group=boxes.along((1, 0, 0, 0, 0)),
        blocks=panels.shape[2],
        panel_strides=panels.strides[:4],
        stages=Stages(tiling.stage.fitting, tiling.stage.size),
        patch_bytes=math.prod(boxes.patch) * tile.row_bytes,
        panels_start=tiling.stage.panels_start,
        tap_bytes=boxes.tap_rows * tile.row_bytes,
    )
    fallback = plan_fallback(plan, conv, results.bias) if zeros else ()
    absent = absent_steps(given) if form.listed and given.zero_fill else ()
    x = boxes.tensor_map(product.x, tile.depth, rounds_to_tf32=dtype == "float32" and not split)
    is_plain = len(phases) == len(taps) == 1 and not any(taps[0].shift + phases[0].first)
    tables = (entries[0].positions, ()) if is_plain else (plan.records(entries), plan.records(found))
    operands = Operands._make((x, panels, *tables, results, absent, fallback))
    run = product_kernel(tile, storing)
    plan.launch_groups(run, sizes.work_groups, operands, sizes=sizes, size=tile.items, resident=tile.resident)


def plan_product(plan: Plan, product: Product) -> None:
    """A residual's rows may lie anywhere, and so be broadcast, unless there are phases."""
    in_place = (
        product.up_stride == (1, 1, 1) and (product.residual or product.y).strides[5] == product.y.strides[5]
    )
    with nullcontext(product) if in_place else with_alike_strides(plan, product) as alike:
        _plan(plan, alike)
