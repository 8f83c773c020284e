"""One step of the LSTM for any number of hidden units, and the operands that every kernel shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...activations import sigmoid, tanh
from ...lang import Pointer, Vec, clamp, fma, load, unrolled, where
from ...layout import Shape, Tensor
from ...plan import Plan
from ...problems import Cell, Lstm, Projection
from ..copy import packed, parameter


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
def length_of(lengths: Pointer, sequence: int, s: Any) -> int:
    length: int = clamp(lengths[sequence * s.lengths], 0, s.steps)
    return length


@unrolled
def time_of(step: int, length: int, direction: int, s: Sizes) -> int:
    time: int = where(((s.reversed >> direction) & 1) != 0, length - 1 - step, step)
    return time


def cell_function(cell: Cell) -> Callable[..., tuple[Vec, Vec]]:
    @unrolled
    def advance(
        recurrent: Sequence[Vec],
        c: Vec,
        o: Operands,
        at: tuple[int, int, int, int],
        s: Sizes,
        count: int | None = None,
    ) -> tuple[Vec, Vec]:
        """The next (h, c), from the recurrent products in the weights' order of gates."""
        sequence, time, direction, unit = at
        projected = o.gates + sequence * s.gates[0] + time * s.gates[1] + direction * s.gates[2] + unit
        bias, peephole = (
            o.bias + 4 * direction * s.hidden + unit,
            o.peephole + 3 * direction * s.hidden + unit,
        )

        def gate(block: int, eye: int | None = None, seen: Vec = c) -> Vec:
            given = load(projected + block * s.hidden, c.lanes, count) + load(
                bias + block * s.hidden, c.lanes, count
            )
            value = recurrent[block] + given
            if cell.peephole and eye is not None:
                value = fma(load(peephole + eye * s.hidden, c.lanes, count), seen, value)
            return value if cell.clip is None else clamp(value, -cell.clip, cell.clip)

        i, f, g, out = cell.gates
        admit = sigmoid(gate(i, eye=0))
        keep = 1.0 - admit if cell.input_forget else sigmoid(gate(f, eye=2))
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
    zeros = plan.table([0.0], plan.real).view(problem.last_h.shape, (0, 0, 0))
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
    )
    reverse = sum(flag << direction for direction, flag in enumerate(problem.reverse))
    strides = (problem.lengths.strides[0], gates.strides, first_h.strides, first_c.strides, problem.y.strides)
    return Operands(*tensors), Sizes(batch, steps, directions, hidden, reverse, *strides)
