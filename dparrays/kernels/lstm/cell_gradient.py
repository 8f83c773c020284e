"""One step of the LSTM's backward pass, for any number of hidden units."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ... import language as lang
from ...language import Array, Vec
from ...problems import Cell
from ...scalars.functions import sigmoid, tanh
from ..blocks.reduce.sums import add
from ..blocks.work import Address
from .cell import OLD_C, Position, Sizes

TOTAL_ROWS = 7  # the gradients of the four gates' bias, and of the three peepholes


class Operands(NamedTuple):
    """The last axis of each array is adjacent hidden units."""

    record: Array  # (sequence, time, direction, row)
    grad: Array  # (sequence, time, direction)
    peephole: Array  # (direction, gate)
    gates: Array  # their gradient: (sequence, time, direction, gate), dense
    h: Array  # the gradients of the state, carried from step to step: (direction, sequence)
    c: Array
    totals: Array  # (the sum or its rounding error, sequence, direction, row)
    lengths: Address


def gradient_function(cell: Cell, lanes: int) -> Callable[[Operands, Position, Sizes], None]:
    @lang.unrolled
    def step_back(o: Operands, at: Position, s: Sizes) -> None:
        """Stores the gradient of one step's gates, and carries that of c to the step before."""
        (sequence, time, direction, unit), (i, f, g, out) = at, cell.gates
        count = s.hidden - unit if lanes > 1 else None

        def read(array: Array, *position: int) -> Vec:
            return lang.load(array.at(*position) + unit, lanes, count)

        def write(array: Array, position: tuple[int, ...], value: Vec) -> None:
            lang.store(array.at(*position) + unit, value, count)

        def recorded(row: int) -> Vec:
            return read(o.record, sequence, time, direction, row)

        def eye(index: int) -> Vec:
            return read(o.peephole, direction, index)

        def clipped(gate: int) -> Vec:
            return lang.clamp(recorded(gate), -s.clip, s.clip) if cell.clips else recorded(gate)

        def through_clip(gate: int, gradient: Vec) -> Vec:
            return lang.where(lang.fabs(recorded(gate)) <= s.clip, gradient, 0.0) if cell.clips else gradient

        admit, candidate, show = sigmoid(clipped(i)), tanh(clipped(g)), sigmoid(clipped(out))
        old_c = recorded(OLD_C)
        keep = 1.0 - admit if cell.input_forget else sigmoid(clipped(f))
        new_c = lang.fma(keep, old_c, admit * candidate)
        squashed, dh = tanh(new_c), read(o.h, direction, sequence) + read(o.grad, sequence, time, direction)
        d = {out: through_clip(out, dh * squashed * show * (1.0 - show))}
        dc = lang.fma(dh * show, 1.0 - squashed * squashed, read(o.c, direction, sequence))
        dc = lang.fma(d[out], eye(1), dc) if cell.peephole else dc
        admitted = candidate - old_c if cell.input_forget else candidate
        d[i] = through_clip(i, dc * admitted * admit * (1.0 - admit))
        d[f] = (
            lang.splat(0.0, lanes) if cell.input_forget else through_clip(f, dc * old_c * keep * (1.0 - keep))
        )
        d[g] = through_clip(g, dc * admit * (1.0 - candidate * candidate))
        carried = dc * keep + d[i] * eye(0) + d[f] * eye(2) if cell.peephole else dc * keep
        write(o.c, (direction, sequence), carried)
        for gate, gradient in d.items():
            write(o.gates, (sequence, time, direction, gate), gradient)
        peepholes = [d[i] * old_c, d[out] * new_c, d[f] * old_c] if cell.peephole else []
        for row, gradient in enumerate([*(d[gate] for gate in range(4)), *peepholes]):
            total, error = ((part, sequence, direction, row) for part in (0, 1))
            grown = add((read(o.totals, *total), read(o.totals, *error)), gradient)
            write(o.totals, total, grown[0])
            write(o.totals, error, grown[1])

    return step_back
