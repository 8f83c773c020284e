"""The input projection on the CPU: one matrix product over only the steps that exist."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import NamedTuple

from ...lang import (
    Kernel,
    NdItem,
    Pointer,
    blocks_in,
    device_func,
    kernel,
    load,
    offset,
    private_array,
    splat,
    store,
    unravel,
    unrolled,
)
from ...layout import Shape
from ...plan import Plan, ceil_div, round_up
from ...problems import Projection
from ..blocks.copy import packed_result, parameter
from ..blocks.copy.movers import mover
from ..blocks.epilogue import plain
from ..blocks.work import length_of, my_tasks
from .cell import with_adjacent_features
from .cpu_panels import GateTile, gate_tile, pack_gates, panel_count, panel_multiplier, strip

_MOST_ROWS = 240  # of a block, which shares each fetch of a panel


class _Sizes(NamedTuple):
    batch: int
    steps: int
    directions: int
    outputs: int
    inputs: int
    panels: int
    block: int  # rows
    pitch: int  # between staged rows
    zero_fill: int
    lengths: int  # this and the rest are strides
    x: Shape
    y: Shape


@functools.cache
def _kernel(shape: GateTile) -> Kernel:
    multiply, move = panel_multiplier(shape), mover(shape.lanes)
    height, lanes, width, area = shape.rows, shape.lanes, shape.width, shape.rows * shape.width

    @unrolled
    def rows_from(first: Pointer, pitch: int) -> tuple[Pointer, ...]:
        return tuple(first + i * pitch for i in range(height))

    @device_func
    def stage(x: Pointer, lengths: Pointer, first: int, staged: Pointer, places: Pointer, s: _Sizes) -> int:
        """Copy a block of existing steps, from the `first`-th, and note where each one's result goes."""
        count, passed = 0, 0
        for sequence in range(s.batch):
            length = length_of(lengths, sequence, s)
            for time in range(max(first - passed, 0), min(first + s.block - passed, length)):
                row = staged + count * s.pitch
                move(x + sequence * s.x[0] + time * s.x[1], 0, plain(row), 0, 1, s.inputs)
                places[count] = sequence * s.y[0] + time * s.y[1]
                count += 1
            passed += length
            if count == s.block:
                break
        return count

    @device_func
    def clear_past_lengths(item: NdItem, lengths: Pointer, y: Pointer, s: _Sizes) -> None:
        for index in range(item.get_global_id(0), s.batch * s.directions, item.get_global_range(0)):
            sequence, direction = unravel(index, (0, s.directions))
            for time in range(length_of(lengths, sequence, s), s.steps):
                row = y + offset((sequence, time, direction, 0), s.y)
                for at in range(0, s.outputs, lanes):
                    store(row + at, splat(0.0, lanes), s.outputs - at)

    @kernel
    def lstm_project(
        item: NdItem,
        x: Pointer,
        panels: Pointer,
        bias: Pointer,
        lengths: Pointer,
        y: Pointer,
        blocks: Pointer,
        s: _Sizes,
    ) -> None:
        staged = blocks + item.get_global_id(0) * s.block * s.pitch
        places = private_array(_MOST_ROWS, "int64")
        sums, existing, count = private_array(area), 0, 0
        for sequence in range(s.batch):
            existing += length_of(lengths, sequence, s)
        block_count = blocks_in(existing, s.block)
        start, stop = my_tasks(item, s.directions * block_count * s.panels)
        for task in range(start, stop):
            direction, block, panel = unravel(task, (0, block_count, s.panels))
            if task == start or panel == 0:
                count = stage(x + direction * s.x[2], lengths, block * s.block, staged, places, s)
            weights = panels + (direction * s.panels + panel) * s.inputs * width
            for top in range(0, count, height):
                multiply(rows_from(staged + top * s.pitch, s.pitch), weights, s.inputs, sums)
                for gate in range(4):
                    column, units = strip(gate, panel, lanes, s.outputs)
                    shift = load(bias + direction * s.outputs + column, lanes, units)
                    for row in range(min(height, count - top)):
                        value = load(sums + row * width + gate * lanes, lanes) + shift
                        store(y + places[top + row] + direction * s.y[2] + column, value, units)
        if s.zero_fill:
            clear_past_lengths(item, lengths, y, s)

    return lstm_project


def plan_projection(problem: Projection, plan: Plan) -> None:
    x, shape, lengths = with_adjacent_features(plan, problem.x), gate_tile(plan), problem.lengths
    batch, steps, directions, inputs = x.shape
    outputs, pitch = problem.y.shape[3], round_up(inputs, 2 * plan.lanes) + plan.lanes
    fitting = plan.device.cache_bytes // 3 // plan.real_bytes // pitch
    block = round_up(min(max(fitting, 48), batch * steps, _MOST_ROWS), shape.rows)
    panels = panel_count(plan, outputs)
    tasks = directions * ceil_div(batch * steps, block) * panels
    weights, bias = (pack_gates(plan, problem.weight), parameter(plan, problem.bias, directions * outputs))
    blocks = plan.scratch((plan.workers(tasks), block, pitch))
    with nullcontext(problem.y) if problem.y.strides[3] == 1 else packed_result(plan, problem.y) as y:
        sizes = _Sizes(
            batch,
            steps,
            directions,
            outputs,
            inputs,
            panels,
            block,
            pitch,
            problem.zero_fill,
            lengths.strides[0],
            x.strides,
            y.strides,
        )
        plan.launch_workers(_kernel(shape), tasks, x, weights, bias, lengths, y, blocks, sizes=sizes)
