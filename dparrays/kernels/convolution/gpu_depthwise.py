"""Depthwise convolution with channels last on a GPU, as a sliding window that lives in registers.

    for each vector of channels, strip of rows, and run of a few columns, an item:
        loads the weights of its channels
        for each step down the strip:
            loads the inputs that the step brings into the window
            adds them, with each tap, to the pending results that they reach
            stores the oldest row of those, which is complete

It takes 2 operations for each result and tap. Memory sees x and y once, and an item loads each input once.
The weight's gradient takes the same walk: see `gradient/gpu_depthwise.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Array, Divisor, Kernel, NdItem, Pointer, Vec
from ...language._hardware import CHUNK_BYTES, prefetch
from ...layout import CHANNELS_LAST, Shape, Space, Tensor
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution, Window
from ..blocks.copy import image_order, parameter, plan_copy
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.padding import PlainSum, plain_writer, plan_plain_sum
from ..blocks.reduce.sums import is_finite
from ..blocks.windows import phase_taps
from .depthwise import refuse_mixing

ITEMS, _WAVES = 128, 3
_REGISTERS, _TOGETHER = 64, 112  # for the weights or for the pending results, and for both
_LONGEST_STRIDE, _TALL, _FARTHEST = 4, 7, 1 << 20


class Cell(NamedTuple):
    n: int
    h: int
    w: int
    c: int


class Tap(NamedTuple):
    """Joins input `position * down_stride + origin + shift` to output `position * up_stride + phase`."""

    cell: int  # of the window
    phase: int
    shift: int


class Slide(NamedTuple):
    """A window along one axis."""

    window: Window
    taps: tuple[Tap, ...]

    @property
    def pending(self) -> int:
        """Positions that one step's inputs reach."""
        return max(tap.shift for tap in self.taps) // self.window.down_stride + 1

    def inputs(self, positions: int) -> list[int]:
        """That so many positions in a row read."""
        return sorted(
            {i * self.window.down_stride + tap.shift for i in range(positions) for tap in self.taps}
        )


class Walk(NamedTuple):
    """What a kernel is compiled for."""

    down: Slide
    across: Slide
    lanes: int
    width: int  # positions of a run
    resident: int
    ahead: int  # steps, whose inputs are on their way to the L2 cache


class Strips(NamedTuple):
    count: int  # type: ignore[assignment]
    grid: tuple[Divisor, ...]  # samples, strips, runs, vectors of channels
    height: int  # in positions, like the next
    rows: int
    top: int  # the origin, like the next
    left: int


def _slide(window: Window, padding: int) -> tuple[Slide, int]:
    """And its origin."""
    phases = phase_taps(window, padding % window.up_stride)
    lowest = min(shift for taps in phases for _, shift in taps)
    taps = (Tap(cell, phase, shift - lowest) for phase, taps in enumerate(phases) for cell, shift in taps)
    return Slide(window, tuple(taps)), lowest + padding // window.up_stride


def upright(conv: Convolution) -> Convolution:
    """A single row leaves nothing to walk down. Then signals become columns, with samples side by side."""
    (deep, high, wide), (front, top, left) = conv.windows, conv.padding
    if high != Window() or top or (conv.x.shape[3], conv.y.shape[3]) != (1, 1):
        return conv
    axes = 3, 1, 2, 4, 0
    x, y, residual = conv.x.pick(axes), conv.y.pick(axes), conv.residual and conv.residual.pick(axes)
    weight, windows = conv.weight.pick([0, 1, 2, 3, 5, 4]), (deep, wide, high)
    return replace(
        conv, x=x, y=y, residual=residual, weight=weight, windows=windows, padding=Space(front, left, top)
    )


def as_cells(image: Tensor) -> Tensor:
    return image.pick([0, 3, 4, 1])


def choose_walk(conv: Convolution, lanes: int) -> Walk | None:
    """With at most so many `lanes`, if any fits the registers."""
    (down, _), (across, _) = map(_slide, conv.windows[1:], conv.padding[1:])
    taps, loads = len(down.taps) * len(across.taps), down.window.down_stride * across.window.down_stride
    results = down.pending * down.window.up_stride * across.window.up_stride  # of a column of positions
    positions = ceil_div(conv.y.shape[4], across.window.up_stride)
    most = min(lanes, _REGISTERS // max(taps, results, 2 * loads), _TOGETHER // (taps + results))
    lanes = next((n for n in (4, 2) if n <= most), 1)
    widths = [n for n in (7, 4, 2, 1) if n * lanes * max(results, 2 * loads) <= _REGISTERS]
    if not widths:
        return None
    width = min(widths, key=lambda n: ceil_div(positions, n) * (n + 1))
    # An input has an address too. A tall window's pending results take more while they move down a row.
    registers = lanes * (taps + results * width) + 3 * len(across.inputs(width))
    is_tight = registers + lanes * results * (down.pending > _TALL) > 115
    # Too few for loads alone to keep the memory busy.
    few_bytes = lanes * loads * conv.x.itemsize < CHUNK_BYTES * down.window.up_stride
    prefetches = few_bytes and len(down.taps) > 1
    return Walk(down, across, lanes, width, resident=3 if is_tight else 4, ahead=2 * prefetches)


def refuse_window(conv: Convolution, device: DeviceInfo) -> str | None:
    if refusal := refuse_mixing(conv):
        return refusal
    if device.kind == "gpu" and not device.tensor_cores:
        return "it needs as many registers as NVIDIA's GPUs have"
    if conv.windows[0] != Window() or conv.padding.d or (conv.x.shape[2], conv.y.shape[2]) != (1, 1):
        return "it is for one or two spatial axes"
    if max(*map(abs, conv.padding), *(w.reach for w in conv.windows)) > _FARTHEST:
        return "its padding or dilation is too large"
    strides = max(max(window.up_stride, window.down_stride) for window in conv.windows)
    if (
        strides > _LONGEST_STRIDE
        or math.prod(conv.weight.shape[3:]) > _REGISTERS
        or not choose_walk(upright(conv), 1)
    ):
        return "its window does not fit the registers"
    return None


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    last = image_order(problem.x) == image_order(problem.y) == CHANNELS_LAST
    return refuse_window(problem, device) or (None if last else "it is for channels last")


def cut_strips(plan: Plan, conv: Convolution, walk: Walk) -> Strips:
    """As few as give a few waves of items, since each strip starts with steps that store nothing."""
    y, (_, top), (_, left) = (Cell(*as_cells(conv.y).shape), *map(_slide, conv.windows[1:], conv.padding[1:]))
    rows = ceil_div(y.h, walk.down.window.up_stride)
    runs = ceil_div(y.w, walk.width * walk.across.window.up_stride)
    at_once, each = plan.device.compute_units * walk.resident * ITEMS, y.n * runs * y.c // walk.lanes
    height = min(max(ceil_div(rows, ceil_div(_WAVES * at_once, each)), 3 * walk.down.pending - 2), 256)
    height = ceil_div(rows, ceil_div(rows, height))
    grid = y.n, ceil_div(rows, height), runs, y.c // walk.lanes
    return Strips(
        math.prod(grid), tuple(map(lang.divisor, grid)), height=height, rows=rows, top=top, left=left
    )


@lang.unrolled
def locate(index: int, walk: Walk, strips: Strips) -> Cell:
    """A strip's first position."""
    n, strip, run, vector = lang.unravel(index, strips.grid)
    return Cell(n, strip * strips.height, run * walk.width, vector * walk.lanes)


def read_step(x: Array, at: Cell, step: int, walk: Walk, strips: Strips) -> dict[tuple[int, int], Vec]:
    """The inputs that a step brings, by row and column. Loads from the nearest cell need no branch."""
    size, tall, wide = Cell(*x.shape), walk.down.window.down_stride, walk.across.window.down_stride
    top, left, inputs = step * tall + strips.top, at.w * wide + strips.left, {}
    columns = walk.across.inputs(walk.width)
    own = columns[max(len(columns) - walk.width * wide, 0) // 2 :][: walk.width * wide]  # and no neighbour's

    def nearest(row: int, column: int) -> Pointer:
        return x.at(
            at.n, lang.clamp(top + row, 0, size.h - 1), lang.clamp(left + column, 0, size.w - 1), at.c
        )

    for row in sorted({tap.shift % tall for tap in walk.down.taps}):
        for column in columns:
            exists = lang.inside(top + row, size.h) & lang.inside(left + column, size.w)
            inputs[row, column] = lang.where(exists, lang.load(nearest(row, column), walk.lanes), 0.0)
        for column in own if walk.ahead else ():
            prefetch(nearest(row + walk.ahead * tall, column))
    return inputs


class _Sizes(NamedTuple):
    strips: Strips
    y: Cell
    y_strides: Shape
    residual_strides: Shape
    plain: PlainSum


@functools.lru_cache(256)
def _kernel(walk: Walk, epilogue: Epilogue) -> Kernel:
    finish, (down, across, lanes, width, *_) = finisher(epilogue), walk
    tall, wide, warm_up = down.window.up_stride, across.window.up_stride, down.pending - 1
    cells = tuple(itertools.product(range(tall), range(width * wide)))  # of a row of positions' results
    write_plainly = plain_writer(epilogue)

    @lang.unrolled
    def begin(weight: Array, bias: Pointer, at: Cell) -> tuple[tuple[Vec, ...], Vec, tuple[Vec, ...]]:
        taps, start = itertools.product(down.taps, across.taps), lang.load(bias + at.c, lanes)
        weights = tuple(lang.load(weight.at(high.cell, tap.cell) + at.c, lanes) for high, tap in taps)
        return weights, start, (start,) * (down.pending * len(cells))

    @lang.unrolled
    def include(
        pending: Sequence[Vec], weights: Sequence[Vec], x: Array, at: Cell, step: int, s: _Sizes
    ) -> tuple[Vec, ...]:
        inputs, sums = read_step(x, at, step, walk, s.strips), list(pending)
        for (high, tap), weight in zip(itertools.product(down.taps, across.taps), weights, strict=True):
            age, row = divmod(high.shift, down.window.down_stride)
            for i in range(width):
                index = age * len(cells) + cells.index((high.phase, i * wide + tap.phase))
                sums[index] = lang.fma(
                    inputs[row, i * across.window.down_stride + tap.shift], weight, sums[index]
                )
        return tuple(sums)

    @lang.unrolled
    def retire(
        pending: Sequence[Vec], start: Vec, out: Output, at: Cell, step: int, s: _Sizes
    ) -> tuple[Vec, ...]:
        for (row, column), total in zip(cells, pending[-len(cells) :], strict=True):
            cell = at._replace(h=(step - warm_up) * tall + row, w=at.w * wide + column)
            target = apart(out, lang.offset(cell, s.y_strides), lang.offset(cell, s.residual_strides))
            wanted = (step >= at.h + warm_up) & (cell.h < s.y.h) & (cell.w < s.y.w)
            lang.when(wanted, functools.partial(finish, total, target))
        return (start,) * len(cells) + tuple(pending[: -len(cells)])

    @lang.unrolled
    def are_finite(weights: Sequence[Vec]) -> Any:
        return is_finite(lang.lane_sum(sum(weights[1:], weights[0])))

    @lang.kernel
    def depthwise(item: NdItem, x: Array, weight: Array, bias: Pointer, out: Output, s: _Sizes) -> None:
        if item.get_global_id(0) < s.strips.count:
            at = locate(item.get_global_id(0), walk, s.strips)
            weights, start, pending = begin(weight, bias, at)
            if not are_finite(weights):  # they would meet the padding
                box = 1, lanes, 1, s.strips.height * tall, width * wide
                write_plainly(s.plain, out, (at.n, at.c, 0, at.h * tall, at.w * wide), box, 0, 1)
                return
            for step in range(at.h, min(at.h + s.strips.height, s.strips.rows) + warm_up):
                pending = retire(include(pending, weights, x, at, step, s), start, out, at, step, s)

    return depthwise


def _by_tap(plan: Plan, weight: Tensor) -> Tensor:
    """As reals of (h, w, channel)."""
    given = weight.pick([4, 5, 0])
    with plan.packing(weight, weight.size) as memory:
        plan_copy(plan, given, memory.reshaped(given.shape))
    return memory.reshaped(given.shape)


def plan_depthwise(problem: Convolution, plan: Plan) -> None:
    problem = upright(problem)
    x, y, residual = (as_cells(t) for t in (problem.x, problem.y, problem.residual or problem.y))
    bias = parameter(plan, problem.bias, y.shape[3])
    lanes = next(n for n in (4, 2, 1) if n == 1 or all(t.has_vectors(-1, n) for t in (x, y, residual, bias)))
    walk = choose_walk(problem, lanes)
    epilogue = Epilogue(problem.activation.function, bool(problem.residual))
    assert walk is not None
    strips, weight = (cut_strips(plan, problem, walk), _by_tap(plan, problem.weight))
    sizes = _Sizes(strips, Cell(*y.shape), y.strides, residual.strides, plan_plain_sum(plan, problem, bias))
    operands = x.array(), weight.array(), bias, output(y, residual, problem.activation.parameters)
    groups = ceil_div(strips.count, ITEMS)
    plan.launch_groups(
        _kernel(walk, epilogue), groups, *operands, sizes=sizes, size=ITEMS, resident=walk.resident
    )
