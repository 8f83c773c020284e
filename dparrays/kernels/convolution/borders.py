"""Borders other than zeros, for the kernels that know only zeros.

    y = conv(x with zeros around it)                      x is read in place
    for each end of each axis whose windows reach outside x:
        strip = the cells that those windows read, picked as numpy.pad would
        y[that end] = conv(strip)

The extra work is that of the outputs at the ends, and a strip is about one window thick. Before a GPU's
product of channels, a small image is one strip: a padded copy then costs less than the launches for its ends.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...dtypes import FLOAT_TYPES
from ...layout import Space, Tensor
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...planning.selector import Implementation, plan_part
from ...problems import Convolution, Window
from ..blocks.copy import image_order, plan_copy
from ..blocks.resample import Taps, plan_resampling
from .margins import has_thin_margins, source_cells
from .pieces import Box, cropped, cut, fits, pieces, plan_in_pieces, whole

_COPIED_IN_AN_END = 1 << 23  # elements that a GPU copies in the time of one end's launches


class Reads(NamedTuple):
    """What a kernel takes as it is, beside floats with zeros around them."""

    borders: bool = False  # if they are thin
    integers: bool = False


def _inner_box(conv: Convolution) -> Box:
    """The outputs whose windows lie within x."""
    box = [range(conv.y.shape[0])]
    for size, outputs, window, padding in zip(
        conv.x.shape[2:], conv.y.shape[2:], conv.windows, conv.padding, strict=True
    ):
        start = min(ceil_div(window.reach - 1 - padding, window.down_stride), outputs)
        box.append(range(start, min(max(ceil_div(size - padding, window.down_stride), start), outputs)))
    return box


def _end_boxes(conv: Convolution) -> Iterator[Box]:
    """The other outputs, each in one box."""
    inner, everything = _inner_box(conv), whole(conv)
    for axis in (1, 2, 3):
        for end in range(inner[axis].start), range(inner[axis].stop, everything[axis].stop):
            if all(box := [*inner[:axis], end, *everything[axis + 1 :]]):
                yield box


def _has_inner_part(conv: Convolution, plan: Plan) -> bool:
    """Before a product of channels, copying a small image is quicker than the launches for its ends."""
    is_gpu_product = plan.device.kind == "gpu" and conv.group_outputs > 1
    if is_gpu_product and conv.x.size <= _COPIED_IN_AN_END * len(list(_end_boxes(conv))):
        return False
    return all(_inner_box(conv))


def _strip_boxes(conv: Convolution, plan: Plan) -> list[Box]:
    return list(_end_boxes(conv)) if _has_inner_part(conv, plan) else [whole(conv)]


def _strip_length(outputs: range, window: Window) -> int:
    """Cells that no tap reads are left out."""
    return min((len(outputs) - 1) * window.down_stride + window.reach, len(outputs) * window.size)


def _strip_size(conv: Convolution, box: Box) -> int:
    return len(box[0]) * conv.x.shape[1] * math.prod(map(_strip_length, box[1:], conv.windows))


def on_strip(conv: Convolution, box: Box, plan: Plan, dtype: str) -> tuple[Convolution, list[Taps]]:
    """An unpadded convolution that gives these outputs, and the taps that fill its x from the real one."""
    windows, taps = [], []
    for size, outputs, window, padding in zip(
        conv.x.shape[2:], box[1:], conv.windows, conv.padding, strict=True
    ):
        starts = np.arange(outputs.start, outputs.stop) * window.down_stride + padding - (window.reach - 1)
        places = starts[0] + np.arange(_strip_length(outputs, window))
        if places[-1] < starts[-1] + window.reach - 1:
            places = (starts[:, None] + np.arange(window.size) * window.dilation).ravel()
            window = Window(window.size, down_stride=window.size)
        windows.append(window)
        taps.append(Taps.picking(source_cells(places, size, conv.border)))
    shape = (len(box[0]), conv.x.shape[1], *(len(each.sources) for each in taps))
    part = replace(
        conv,
        x=plan.scratch(shape, dtype, image_order(conv.x)),
        y=cut(conv.y, box),
        residual=conv.residual and cut(conv.residual, box),
        windows=(windows[0], windows[1], windows[2]),
        padding=Space(*(window.reach - 1 for window in windows)),
        border="zeros",
    )
    return part, taps


def _on_filled_strip(conv: Convolution, box: Box, plan: Plan, family: str) -> Convolution:
    part, taps = on_strip(conv, box, plan, conv.x.dtype if conv.x.dtype in FLOAT_TYPES else plan.real)
    plan_resampling(family, plan, conv.x.cut(0, box[0].start, box[0].stop), part.x, taps)
    return part


def _needs_strips(conv: Convolution, reads_borders: bool) -> bool:
    return conv.border != "zeros" and conv.y.size > 0 and not (reads_borders and has_thin_margins(conv))


def parts(conv: Convolution, plan: Plan, family: str, *, reads_borders: bool) -> list[Convolution]:
    """Convolutions whose border a kernel knows, among which each output lies once. Strips are filled."""
    if not _needs_strips(conv, reads_borders):
        return [conv]
    inner = [cropped(replace(conv, border="zeros"), _inner_box(conv))] if _has_inner_part(conv, plan) else []
    return [*inner, *(_on_filled_strip(conv, box, plan, family) for box in _strip_boxes(conv, plan))]


def as_floats(image: Tensor, plan: Plan) -> Tensor:
    if image.dtype in FLOAT_TYPES:
        return image
    floats = plan.scratch(image.shape, order=image_order(image))
    plan_copy(plan, image, floats)
    return floats


def _plan(
    kernel: Implementation, reads: Reads, kernels: Sequence[Implementation], conv: Convolution, plan: Plan
) -> None:
    def plan_on_floats(part: Convolution, plan: Plan) -> None:
        floats = replace(part, x=as_floats(part.x, plan))  # which lie otherwise than x: it may refuse them
        plan_part([kernel, *kernels], floats, plan, kernel.family)

    converts = conv.x.dtype not in FLOAT_TYPES and not reads.integers
    has_whole_samples = not converts or fits(plan, math.prod(conv.x.shape[1:]))
    bordered = _needs_strips(conv, reads.borders and has_whole_samples)
    if has_inner_part := not bordered or _has_inner_part(conv, plan):
        inner = replace(conv, border="zeros") if bordered else conv
        with plan.passing_scratch():
            if converts:
                plan_in_pieces(plan_on_floats, inner, plan, lambda part: part.x.size)
            else:
                kernel.plan(inner, plan)
    for strip in _strip_boxes(conv, plan) if bordered else ():
        for box in pieces(plan, strip, functools.partial(_strip_size, conv)):
            with plan.passing_scratch():
                end = _on_filled_strip(conv, box, plan, kernel.family)
                plan_part(kernels if has_inner_part else [kernel, *kernels], end, plan, kernel.family)


def with_borders(kernels: dict[Implementation, Reads]) -> list[Implementation]:
    """The same kernels, for any border and for integer images."""

    def adapted(kernel: Implementation, reads: Reads) -> Implementation:
        def refuse(conv: Convolution, device: DeviceInfo) -> str | None:
            is_empty = 0 in conv.weight.shape  # then the reference runs it
            return None if is_empty else kernel.refuse(conv, device)

        return kernel._replace(plan=functools.partial(_plan, kernel, reads, list(kernels)), refuse=refuse)

    return list(map(adapted, kernels, kernels.values()))
