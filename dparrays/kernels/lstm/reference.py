"""The LSTM as its formula: a work item for each projected value, and for each sequence and direction."""

from __future__ import annotations

from typing import NamedTuple

from ... import language as lang
from ...language import Array, Kernel, NdItem, Pointer
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import Cell, Lstm, Projection
from ..blocks.copy import parameter
from ..blocks.gemm.reference import dot
from ..blocks.work import length_of
from .cell import Operands, Sizes, cell_function, input_gates, plan_operands, time_of


@lang.kernel
def lstm_project(item: NdItem, x: Array, weight: Array, bias: Array, lengths: Array, y: Array) -> None:
    for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
        sequence, time, direction, row = lang.unravel(index, y.shape)
        value = lang.splat(0.0)
        if time < lengths.at(sequence)[0]:
            features, weights = x.at(sequence, time, direction), weight.at(direction, row)
            value = (
                dot(features, x.strides[3], weights, weight.strides[2], x.shape[3]) + bias.at(direction)[row]
            )
        y.at(sequence, time, direction, row)[0] = value


def plan_projection(problem: Projection, plan: Plan) -> None:
    y = problem.y
    bias = parameter(plan, problem.bias, y.shape[2] * y.shape[3]).reshaped(y.shape[2:])
    arrays = (tensor.array() for tensor in (problem.x, problem.weight, bias, problem.lengths))
    plan.launch_items(lstm_project, y.size, *arrays, sizes=y.array())


class _Recurrence(NamedTuple):
    lstm: Sizes
    weight: Shape


def _kernel(cell: Cell) -> Kernel:
    advance = cell_function(cell)

    @lang.kernel
    def lstm(item: NdItem, o: Operands, weight: Pointer, states: Pointer, sizes: _Recurrence) -> None:
        s, block, across = sizes.lstm, sizes.lstm.hidden * sizes.weight[1], sizes.weight[2]
        for index in range(item.get_global_id(0), s.directions * s.batch, item.get_global_range(0)):
            direction, sequence = lang.unravel(index, (0, s.batch))
            length, h = length_of(o.lengths, sequence, s), states + 3 * index * s.hidden
            next_h, c = h + s.hidden, h + 2 * s.hidden
            for unit in range(s.hidden):
                h[unit] = o.first_h[lang.offset((direction, sequence, unit), s.first_h)]
                c[unit] = o.first_c[lang.offset((direction, sequence, unit), s.first_c)]
            for step in range(length):
                time = time_of(step, length, direction, s)
                for unit in range(s.hidden):
                    row = weight + lang.offset((direction, unit, 0), sizes.weight)
                    products = (
                        dot(h, 1, row, across, s.hidden),
                        dot(h, 1, row + block, across, s.hidden),
                        dot(h, 1, row + 2 * block, across, s.hidden),
                        dot(h, 1, row + 3 * block, across, s.hidden),
                    )
                    at = sequence, time, direction, unit
                    next_h[unit], c[unit] = advance(
                        input_gates(o, at, s), products, (h[unit], c[unit]), o, at, s
                    )
                    o.y[lang.offset(at, s.y)] = next_h[unit]
                h, next_h = next_h, h
            for unit in range(s.hidden):
                o.last_h[index * s.hidden + unit], o.last_c[index * s.hidden + unit] = (h[unit], c[unit])
                for time in range(length, s.steps):
                    o.y[lang.offset((sequence, time, direction, unit), s.y)] = 0

    return lstm


def plan_lstm(problem: Lstm, plan: Plan) -> None:
    operands, sizes = plan_operands(plan, problem, plan_projection)
    items, weight = sizes.directions * sizes.batch, problem.weight_hh
    states = plan.scratch((items, 3, sizes.hidden))
    plan.launch_items(
        _kernel(problem.cell), items, operands, weight, states, sizes=_Recurrence(sizes, weight.strides)
    )
