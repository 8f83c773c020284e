"""One step of the LSTM for any number of hidden units, and the operands that every kernel shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Vec
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import Cell, Lstm, Projection
from ...scalars.functions import sigmoid, tanh
from ..blocks.copy import packed, parameter
from ..blocks.gemm.cpu.products import with_adjacent_features
from ..blocks.work import Address

RECORD_ROWS, OLD_H, OLD_C = 6, 4, 5  # a step's record starts with its four gates


class Operands(NamedTuple):
    gates: Address  # the projected input, with adjacent features
    bias: Address
    peephole: Address
    lengths: Address
    first_h: Address
    first_c: Address
    y: Address
    last_h: Address  # dense, like last_c
    last_c: Address
    record: Address  # dense; the gates are those before any clipping


class Sizes(NamedTuple):
    batch: int
    steps: int
    directions: int
    hidden: int
    reversed: int  # a bit for each direction
    clip: float
    lengths: int  # this and the rest are strides
    gates: Shape = ()  # only the forward pass has these
    first_h: Shape = ()
    first_c: Shape = ()
    y: Shape = ()

    @classmethod
    def of(cls, problem: Lstm, *strides: Shape) -> Sizes:
        batch, steps, directions, hidden = problem.y.shape
        bits = sum(flag << direction for direction, flag in enumerate(problem.reverse))
        return cls(batch, steps, directions, hidden, bits, problem.clip, problem.lengths.strides[0], *strides)


@lang.unrolled
def time_of(step: int, length: int, direction: int, s: Any) -> int:
    time: int = lang.where(((s.reversed >> direction) & 1) != 0, length - 1 - step, step)
    return time


Position = tuple[int, int, int, int]  # sequence, time, direction, unit


@lang.unrolled
def input_gates(
    o: Operands, at: Position, s: Sizes, lanes: int = 1, count: int | None = None
) -> tuple[Vec, ...]:
    """The projection plus the bias, in the weights' order of gates."""
    projected, bias = o.gates + lang.offset(at, (*s.gates[:3], 1)), o.bias + 4 * at[2] * s.hidden + at[3]
    starts = (block * s.hidden for block in range(4))
    return tuple(
        lang.load(projected + start, lanes, count) + lang.load(bias + start, lanes, count) for start in starts
    )


def cell_function(cell: Cell) -> Callable[..., tuple[Vec, Vec]]:
    @lang.unrolled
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
                lang.store(o.record + ((first + row) * s.hidden + unit), value, count)

        def gate(block: int, eye: int | None = None, seen: Vec = c) -> Vec:
            value = given[block] + recurrent[block]
            if cell.peephole and eye is not None:
                value = lang.fma(lang.load(peephole + eye * s.hidden, c.lanes, count), seen, value)
            keep_record(block, value)
            return lang.clamp(value, -s.clip, s.clip) if cell.clips else value

        keep_record(OLD_H, state[0])
        keep_record(OLD_C, c)
        i, f, g, out = cell.gates
        admit = sigmoid(gate(i, eye=0))
        forget = gate(f, eye=2)  # recorded even if it is not used
        keep = 1.0 - admit if cell.input_forget else sigmoid(forget)
        c = lang.fma(keep, c, admit * tanh(gate(g)))
        return sigmoid(gate(out, eye=1, seen=c)) * tanh(c), c

    return advance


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
    operands = Operands(
        gates=gates,
        bias=bias,
        peephole=packed(plan, problem.peephole) if problem.peephole else bias,
        lengths=problem.lengths,
        first_h=first_h,
        first_c=first_c,
        y=problem.y,
        last_h=problem.last_h,
        last_c=problem.last_c,
        record=problem.record or problem.y,
    )
    return operands, Sizes.of(problem, gates.strides, first_h.strides, first_c.strides, problem.y.strides)
