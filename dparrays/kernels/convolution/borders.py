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

import numpy as np

from ...dtypes import FLOAT_TYPES
from ...layout import Space, Tensor
from ...planning.plan import Plan, ceil_div
from ...planning.selector import Implementation, plan_part
from ...problems import Convolution, Window
from ..blocks.copy import image_order, plan_copy
from ..blocks.resample import Taps, plan_resampling
from .batches import plan_in_batches
from .margins import has_thin_margins, source_cells

Box = Sequence[range]  # of outputs along d, h and w
_COPIED_IN_AN_END = 1 << 23  # elements that a GPU copies in the time of one end's launches
_STAGING = "cpu_dense", "cpu_winograd", "cpu_tiles"  # these kernels pick a border's cells themselves


def _cut(image: Tensor, box: Box) -> Tensor:
    for axis, outputs in enumerate(box, 2):
        image = image.cut(axis, outputs.start, outputs.stop)
    return image


def whole(conv: Convolution) -> Box:
    return [range(size) for size in conv.y.shape[2:]]


def _inner_box(conv: Convolution) -> Box:
    """The outputs whose windows lie within x."""
    box = []
    for size, outputs, window, padding in zip(
        conv.x.shape[2:], conv.y.shape[2:], conv.windows, conv.padding, strict=True
    ):
        start = min(ceil_div(window.reach - 1 - padding, window.down_stride), outputs)
        box.append(range(start, min(max(ceil_div(size - padding, window.down_stride), start), outputs)))
    return box


def _end_boxes(conv: Convolution) -> Iterator[Box]:
    """The other outputs, each in one box."""
    inner, everything = _inner_box(conv), whole(conv)
    for axis in range(3):
        for end in range(inner[axis].start), range(inner[axis].stop, everything[axis].stop):
            if all(box := [*inner[:axis], end, *everything[axis + 1 :]]):
                yield box


def on_strip(conv: Convolution, box: Box, plan: Plan, dtype: str) -> tuple[Convolution, list[Taps]]:
    """An unpadded convolution that gives these outputs, and the taps that fill its x from the real one."""
    windows, taps = [], []
    for size, outputs, window, padding in zip(conv.x.shape[2:], box, conv.windows, conv.padding, strict=True):
        starts = np.arange(outputs.start, outputs.stop) * window.down_stride + padding - (window.reach - 1)
        span = (len(outputs) - 1) * window.down_stride + window.reach
        if span > len(outputs) * window.size:  # cells that no tap reads are left out
            places = (starts[:, None] + np.arange(window.size) * window.dilation).ravel()
            window = Window(window.size, down_stride=window.size)
        else:
            places = starts[0] + np.arange(span)
        windows.append(window)
        taps.append(Taps.picking(source_cells(places, size, conv.border)))
    shape = (*conv.x.shape[:2], *(len(each.sources) for each in taps))
    part = replace(
        conv,
        x=plan.scratch(shape, dtype, image_order(conv.x)),
        y=_cut(conv.y, box),
        residual=conv.residual and _cut(conv.residual, box),
        windows=(windows[0], windows[1], windows[2]),
        padding=Space(*(window.reach - 1 for window in windows)),
        border="zeros",
    )
    return part, taps


def _needs_strips(kernel: Implementation, conv: Convolution) -> bool:
    reads_border = kernel.name in _STAGING and has_thin_margins(conv)
    return conv.border != "zeros" and conv.y.size > 0 and not reads_border


def _has_inner_part(conv: Convolution, plan: Plan) -> bool:
    """Before a product of channels, copying a small image is quicker than the launches for its ends."""
    is_gpu_product = plan.device.kind == "gpu" and conv.group_outputs > 1
    if is_gpu_product and conv.x.size <= _COPIED_IN_AN_END * len(list(_end_boxes(conv))):
        return False
    return all(_inner_box(conv))


def _ends(conv: Convolution, plan: Plan, family: str) -> Iterator[Convolution]:
    for box in _end_boxes(conv) if _has_inner_part(conv, plan) else [whole(conv)]:
        part, taps = on_strip(conv, box, plan, conv.x.dtype if conv.x.dtype in FLOAT_TYPES else plan.real)
        plan_resampling(family, plan, conv.x, part.x, taps)
        yield part


def parts(kernel: Implementation, conv: Convolution, plan: Plan, family: str) -> list[Convolution]:
    """Convolutions whose border the kernel knows, among which each output lies once. Strips are filled."""
    if not _needs_strips(kernel, conv):
        return [conv]
    box = _inner_box(conv)
    axes = zip(box, conv.windows, conv.padding, strict=True)
    starts = [
        outputs.start * window.down_stride + padding - (window.reach - 1) for outputs, window, padding in axes
    ]
    inner = replace(
        conv,
        x=_cut(conv.x, list(map(range, starts, conv.x.shape[2:]))),
        y=_cut(conv.y, box),
        residual=conv.residual and _cut(conv.residual, box),
        padding=Space(*(window.reach - 1 for window in conv.windows)),
        border="zeros",
    )
    return [*[inner] * _has_inner_part(conv, plan), *_ends(conv, plan, family)]


def as_floats(image: Tensor, plan: Plan) -> Tensor:
    if image.dtype in FLOAT_TYPES:
        return image
    floats = plan.scratch(image.shape, order=image_order(image))
    plan_copy(plan, image, floats)
    return floats


def _converts(kernel: Implementation, conv: Convolution) -> bool:
    """Products of channels move raw floats. Beside their arithmetic, converting x first costs little."""
    return conv.x.dtype not in FLOAT_TYPES and "depthwise" not in kernel.name


def _copied_cells(conv: Convolution, plan: Plan) -> int:
    """Of one channel, in all strips."""
    return sum(
        math.prod(
            min((len(outputs) - 1) * window.down_stride + window.reach, len(outputs) * window.size)
            for outputs, window in zip(box, conv.windows, strict=True)
        )
        for box in (_end_boxes(conv) if _has_inner_part(conv, plan) else [whole(conv)])
    )


def _plan_batch(
    kernel: Implementation, kernels: Sequence[Implementation], conv: Convolution, plan: Plan
) -> None:
    family, bordered = kernel.family, _needs_strips(kernel, conv)
    if has_inner_part := not bordered or _has_inner_part(conv, plan):
        inner = replace(conv, border="zeros") if bordered else conv
        if _converts(kernel, conv):  # the floats lie otherwise than x, so the kernel may refuse them
            plan_part([kernel, *kernels], replace(inner, x=as_floats(conv.x, plan)), plan, family)
        else:
            kernel.plan(inner, plan)
    for end in _ends(conv, plan, family) if bordered else ():
        plan_part(kernels if has_inner_part else [kernel, *kernels], end, plan, family)


def _plan(kernel: Implementation, kernels: Sequence[Implementation], conv: Convolution, plan: Plan) -> None:
    cells = _copied_cells(conv, plan) if _needs_strips(kernel, conv) else 0
    cells += _converts(kernel, conv) * math.prod(conv.x.shape[2:])
    plan_in_batches(functools.partial(_plan_batch, kernel, kernels), conv, plan, cells * conv.x.shape[1])


def with_borders(kernels: Sequence[Implementation]) -> list[Implementation]:
    """The same kernels, for any border and for integer images."""
    return [kernel._replace(plan=functools.partial(_plan, kernel, kernels)) for kernel in kernels]
