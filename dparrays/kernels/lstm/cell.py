"""One step of the LSTM for any number of hidden units, and the operands that every kernel shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...activations import sigmoid, tanh
from ...lang import Pointer, Vec, clamp, fma, load, offset, store, unrolled, where
from ...layout import Shape, Tensor
from ...plan import Plan
from ...problems import Cell, Lstm, Projection
from ..blocks.copy import packed, parameter

RECORD_ROWS = 6


class Operands(NamedTuple):
    gates: Pointer  # the projected input, with adjacent features
    bias: Pointer
    peephole: Pointer
    lengths: Pointer
    first_h: Pointer
    first_c: Pointer
    y: Pointer
    last_h: Pointer  # dense, like last_c
    last_c: Pointer
    record: Pointer  # dense; the gates are those before any clipping


class Sizes(NamedTuple):
    batch: int
    steps: int
    directions: int
    hidden: int
    reversed: int  # a bit for each direction
    lengths: int  # this and the rest are strides
    gates: Shape
    first_h: Shape
    first_c: Shape
    y: Shape


@unrolled
def time_of(step: int, length: int, direction: int, s: Any) -> int:
    time: int = where(((s.reversed >> direction) & 1) != 0, length - 1 - step, step)
    return time


Position = tuple[int, int, int, int]  # sequence, time, direction, unit


@unrolled
def input_gates(
    o: Operands, at: Position, s: Sizes, lanes: int = 1, count: int | None = None
) -> tuple[Vec, ...]:
    """The projection plus the bias, in the weights' order of gates."""
    projected, bias = o.gates + offset(at, (*s.gates[:3], 1)), o.bias + 4 * at[2] * s.hidden + at[3]
    starts = (block * s.hidden for block in range(4))
    return tuple(load(projected + start, lanes, count) + load(bias + start, lanes, count) for start in starts)


def cell_function(cell: Cell) -> Callable[..., tuple[Vec, Vec]]:
    @unrolled
    def advance(
        given: Sequence[Vec],
        recurrent: Sequence[Vec],
        state: tuple[Vec, Vec],
        o: Operands,
        at: Position,
        s: Sizes,
        count: int | None = None,
    ) -> tuple[Vec, Vec]:
        """The next (h, c), from the input's and the state's parts of the gates."""
        (sequence, time, direction, unit), c = at, state[1]
        peephole = o.peephole + 3 * direction * s.hidden + unit

        def keep_record(row: int, value: Vec) -> None:
            if cell.records:
                first = ((sequence * s.steps + time) * s.directions + direction) * RECORD_ROWS
                store(o.record + ((first + row) * s.hidden + unit), value, count)

        def gate(block: int, eye: int | None = None, seen: Vec = c) -> Vec:
            value = given[block] + recurrent[block]
            if cell.peephole and eye is not None:
                value = fma(load(peephole + eye * s.hidden, c.lanes, count), seen, value)
            keep_record(block, value)
            return value if cell.clip is None else clamp(value, -cell.clip, cell.clip)

        keep_record(4, state[0])
        keep_record(5, c)
        i, f, g, out = cell.gates
        admit = sigmoid(gate(i, eye=0))
        forget = gate(f, eye=2)  # recorded even if it is not used
        keep = 1.0 - admit if cell.input_forget else sigmoid(forget)
        c = fma(keep, c, admit * tanh(gate(g)))
        return sigmoid(gate(out, eye=1, seen=c)) * tanh(c), c

    return advance


def with_adjacent_features(plan: Plan, x: Tensor) -> Tensor:
    """A sequence tensor whose last stride is 1. Directions that share their input still do."""
    if x.strides[3] == 1 or x.shape[3] == 1:
        return x
    if x.strides[2]:
        return packed(plan, x)
    shared = packed(plan, replace(x, shape=(*x.shape[:2], 1, x.shape[3])))
    return shared.view(x.shape, (*shared.strides[:2], 0, 1))


def reversal_bits(problem: Lstm) -> int:
    return sum(flag << direction for direction, flag in enumerate(problem.reverse))


def plan_operands(
    plan: Plan, problem: Lstm, project: Callable[[Projection, Plan], None]
) -> tuple[Operands, Sizes]:
    """Project the input if that is still to do, and gather what the recurrence reads and writes."""
    batch, steps, directions, hidden = problem.y.shape
    if problem.weight_ih:
        gates = plan.scratch((batch, steps, directions, 4 * hidden))
        project(Projection(problem.x, problem.weight_ih, None, problem.lengths, gates, zero_fill=False), plan)
    else:
        gates = with_adjacent_features(plan, problem.x)
    zeros = plan.filled(problem.last_h.shape)
    first_h, first_c = problem.first_h or zeros, problem.first_c or zeros
    bias = parameter(plan, problem.bias, math.prod(gates.shape[2:]))
    peephole = packed(plan, problem.peephole) if problem.peephole else bias
    tensors: tuple[Any, ...] = (
        gates,
        bias,
        peephole,
        problem.lengths,
        first_h,
        first_c,
        problem.y,
        problem.last_h,
        problem.last_c,
        problem.record or problem.y,
    )
    strides = (problem.lengths.strides[0], gates.strides, first_h.strides, first_c.strides, problem.y.strides)
    return Operands(*tensors), Sizes(batch, steps, directions, hidden, reversal_bits(problem), *strides)
