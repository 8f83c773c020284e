"""One step of the LSTM's backward pass, for any number of hidden units."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ...activations import sigmoid, tanh
from ...lang import Pointer, Vec, clamp, fabs, fma, load, offset, splat, store, unrolled, where
from ...layout import Shape
from ...problems import Cell
from .cell import RECORD_ROWS, Position

TOTAL_ROWS = 7  # the gradients of the four gates' bias, and of the three peepholes


class Operands(NamedTuple):
    record: Pointer
    grad: Pointer  # with adjacent features
    peephole: Pointer
    lengths: Pointer
    gates: Pointer  # their gradient: dense (batch, step, direction, 4 * hidden)
    h: Pointer  # the gradients of the state, carried from step to step: dense (direction, batch, hidden)
    c: Pointer
    totals: Pointer  # [sequence][direction][TOTAL_ROWS][hidden]


class Sizes(NamedTuple):
    batch: int
    steps: int
    directions: int
    hidden: int
    reversed: int  # a bit for each direction
    lengths: int  # this and the rest are strides
    grad: Shape


@unrolled
def gates_at(sequence: int, time: int, direction: int, s: Sizes) -> int:
    return ((sequence * s.steps + time) * s.directions + direction) * 4 * s.hidden


def retreat_function(cell: Cell, lanes: int) -> Callable[[Operands, Position, Sizes], None]:
    @unrolled
    def retreat(o: Operands, at: Position, s: Sizes) -> None:
        """Stores the gradient of one step's gates, and carries that of c to the step before."""
        (sequence, time, direction, unit), (i, f, g, out) = at, cell.gates
        count, start = s.hidden - unit if lanes > 1 else None, gates_at(sequence, time, direction, s)
        carried = (direction * s.batch + sequence) * s.hidden + unit
        totals = sequence * s.directions + direction

        def row(first: Pointer, index: int) -> Vec:
            return load(first + index * s.hidden, lanes, count)

        def eye(index: int) -> Vec:
            return row(o.peephole + 3 * direction * s.hidden + unit, index)

        def clipped(block: int) -> Vec:
            return (
                row(record, block) if cell.clip is None else clamp(row(record, block), -cell.clip, cell.clip)
            )

        def through_clip(block: int, gradient: Vec) -> Vec:
            return (
                gradient if cell.clip is None else where(fabs(row(record, block)) <= cell.clip, gradient, 0.0)
            )

        record = o.record + start // 4 * RECORD_ROWS + unit
        admit = sigmoid(clipped(i))
        candidate = tanh(clipped(g))
        show = sigmoid(clipped(out))
        old_c = row(record, 5)
        keep = 1.0 - admit if cell.input_forget else sigmoid(clipped(f))
        new_c = fma(keep, old_c, admit * candidate)
        squashed, dh = tanh(new_c), row(o.h + carried, 0) + row(o.grad + offset(at, s.grad), 0)
        d = {out: through_clip(out, dh * squashed * show * (1.0 - show))}
        dc = fma(dh * show, 1.0 - squashed * squashed, row(o.c + carried, 0))
        dc = fma(d[out], eye(1), dc) if cell.peephole else dc
        d[i] = through_clip(
            i, dc * (candidate - old_c if cell.input_forget else candidate) * admit * (1.0 - admit)
        )
        d[f] = splat(0.0, lanes) if cell.input_forget else through_clip(f, dc * old_c * keep * (1.0 - keep))
        d[g] = through_clip(g, dc * admit * (1.0 - candidate * candidate))
        store(o.c + carried, dc * keep + d[i] * eye(0) + d[f] * eye(2) if cell.peephole else dc * keep, count)
        for block, gradient in d.items():
            store(o.gates + (start + block * s.hidden + unit), gradient, count)
        peepholes = [d[i] * old_c, d[out] * new_c, d[f] * old_c] if cell.peephole else []
        for index, gradient in enumerate([*(d[block] for block in range(4)), *peepholes]):
            total = o.totals + ((totals * TOTAL_ROWS + index) * s.hidden + unit)
            store(total, row(total, 0) + gradient, count)

    return retreat
