"""A task's sums as the formula has them, for when NaN or infinity is about.

The quick kernels make NaN where the formula does not: Winograd's transforms spread it over a whole tile,
and an infinite weight times the zeros around x is NaN too. This reads the caller's weights a value at a
time, and multiplies no padding. It is a few times slower.
"""

from __future__ import annotations

from collections.abc import Callable

from ...lang import (
    Pointer,
    blocks_in,
    device_func,
    maximum,
    minimum,
    offset,
    private_array,
    unravel,
    unrolled,
)
from ..blocks.gemm.cpu.kernel import A, B, C, Microkernel, load_row, macro_kernel, store_row
from ..blocks.gemm.cpu.schedule import Segment, Span
from .cpu_layer import Layer, Phase, Tap, Task

_DEPTH = 64  # input channels at a time


@unrolled
def _reaching(task: Task, tap: Tap, layer: Layer) -> tuple[Span, ...]:
    """Along d, h and w, the tile's positions whose input at this tap lies within x."""
    steps, found = (axis.step for axis in (layer.staging.d, layer.staging.h, layer.staging.w)), []
    for corner, size, step, shift, cells in zip(
        task.tile.corner[1:], task.tile.size[1:], steps, tap.shift, layer.x.shape[2:], strict=True
    ):
        start, stop = (blocks_in(maximum(end - corner * step - shift, 0), step) for end in (0, cells))
        found.append(Span(start, minimum(stop, size)))
    return tuple(found)


def plain_summer(shape: Microkernel) -> Callable[[Task, Phase, Layer], None]:
    multiply_block = macro_kernel(shape._replace(heights=(2,)))
    vectors, lanes, nr, panel_size = shape.vectors, shape.lanes, shape.nr, _DEPTH * shape.nr

    @device_func
    def gather(task: Task, tap: Tap, first: int, depth: int, layer: Layer, panel: Pointer) -> None:
        weight = layer.weight
        source = weight.at(task.group, first, task.panel * nr, tap.place.d, tap.place.h, tap.place.w)
        for column in range(nr):
            for k in range(depth):
                panel[k * nr + column] = source[
                    offset((k, min(column, task.channels - 1)), weight.strides[1:3])
                ]

    @device_func
    def sum_plainly(task: Task, phase: Phase, layer: Layer) -> None:
        size, sums, panel, inputs = (
            task.tile.size,
            task.sums + phase.sums,
            private_array(panel_size),
            layer.weight.shape[1],
        )
        for position in range(size.n * size.d * size.h * size.w):
            store_row(
                sums + offset(unravel(position, size), layer.sum_strides), load_row(task.bias, vectors, lanes)
            )
        for index in range(phase.taps.start, phase.taps.stop):
            tap = layer.taps[index]
            planes, rows, columns = _reaching(task, tap, layer)
            lines = size.n, max(planes.stop - planes.start, 0), max(rows.stop - rows.start, 0)
            for first in range(0, inputs, _DEPTH):
                segment = Segment(a=tap.staged + first, b=0, depth=min(_DEPTH, inputs - first))
                gather(task, tap, first, segment.depth, layer, panel)
                for line in range(lines[0] * lines[1] * lines[2]):
                    n, d, h = unravel(line, lines)
                    at = n, planes.start + d, rows.start + h, columns.start
                    a = A(
                        start=task.staged + offset(at, layer.staged_strides),
                        rows=layer.staged_strides.w,
                        step=1,
                    )
                    c = C(start=sums + offset(at, layer.sum_strides), rows=layer.sum_strides.w)
                    b = B(start=panel, pitch=lanes, step=nr, ahead=None)
                    multiply_block(a, b, c, columns.stop - columns.start, segment, 1, False, False)

    return sum_plainly
