"""Takes a convolution a piece at a time on a CPU, so that the copies which a kernel needs stay small."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...layout import Space, Tensor
from ...planning.plan import Plan, ceil_div
from ...problems import Convolution
from ..blocks.padding import places_read

Box = Sequence[range]  # of outputs, along n, d, h and w
_COPY_BYTES = 16 << 20


def whole(conv: Convolution) -> Box:
    return [range(conv.y.shape[axis]) for axis in (0, 2, 3, 4)]


def cut(image: Tensor, box: Box) -> Tensor:
    for axis, cells in zip((0, 2, 3, 4), box, strict=True):
        image = image.cut(axis, cells.start, cells.stop)
    return image


def cropped(conv: Convolution, box: Box) -> Convolution:
    """For these outputs, with the part of x that they read. Only zeros may lie beyond a part."""
    cells, padding = [box[0]], []
    for axis, outputs in enumerate(box[1:]):
        window, size = conv.windows[axis], conv.x.shape[2 + axis]
        shifted = conv.padding[axis] + outputs.start * window.down_stride
        read = (
            places_read(window, shifted, len(outputs))
            if len(outputs) < conv.y.shape[2 + axis]
            else range(size)
        )
        start = max(min(read.start, size - 1), 0)
        cells.append(range(start, min(max(read.stop, start + 1), size)))
        padding.append(shifted - start * window.up_stride)
    x, y, residual = cut(conv.x, cells), cut(conv.y, box), conv.residual and cut(conv.residual, box)
    return replace(conv, x=x, y=y, residual=residual, padding=Space(*padding))


def fits(plan: Plan, copied: int) -> bool:
    """Whether so many elements may be copied at once."""
    return plan.device.kind == "gpu" or copied * plan.real_bytes <= _COPY_BYTES


def pieces(plan: Plan, box: Box, copied: Callable[[Box], int]) -> Iterator[Box]:
    """The box, cut along its outer axes until the elements that each piece has `copied` fit."""
    size = copied(box)
    for axis, outputs in enumerate(box if not fits(plan, size) else ()):
        count = min(ceil_div(size * plan.real_bytes, _COPY_BYTES), len(outputs))
        ends = itertools.pairwise(len(outputs) * i // count for i in range(count + 1 if count else 0))
        parts = [[*box[:axis], outputs[start:stop], *box[axis + 1 :]] for start, stop in ends]
        if parts and 4 * copied(parts[count // 2]) <= 3 * size:  # or else the windows' overlap is most of it
            for part in parts:
                yield from pieces(plan, part, copied)
            return
    yield box


def plan_in_pieces(
    planner: Callable[[Convolution, Plan], None],
    conv: Convolution,
    plan: Plan,
    copied: Callable[[Convolution], int],
) -> None:
    """The planner makes so many elements of `copied` scratch. A border allows only whole samples."""
    if fits(plan, copied(conv)):
        planner(conv, plan)
        return

    def copied_for(box: Box) -> int:
        return copied(cropped(conv, box if conv.border == "zeros" else [box[0], *whole(conv)[1:]]))

    for box in pieces(plan, whole(conv), copied_for):
        with plan.passing_scratch():
            planner(cropped(conv, box), plan)
