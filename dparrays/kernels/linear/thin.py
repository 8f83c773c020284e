"""Products with few results for their depth, which would leave a GEMM's tiles, or most of the cores, empty.

    thin:  y[row, column] = epilogue(bias + sum over k of x[row, k] * weight[column, k])   # as a reduction
    deep:  partials[piece] = x[:, piece of k] @ weight[:, piece of k].T                    # a batched GEMM
           y = epilogue(sum of the partials)

A thin product is a matrix times a vector, in either order. It reads the matrix once, where it lies, and its
lanes run along whichever axis is adjacent. So memory sets its speed, and nothing is packed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ... import language as lang
from ...layout import Tensor, memory_order
from ...planning.plan import DeviceInfo, Plan, ceil_div, round_up
from ...problems import Linear
from ..blocks.epilogue import Epilogue
from ..blocks.gemm.cpu.schedule import DEEPEST
from ..blocks.reduce import Reduction, Values
from ..blocks.reduce.row import Elements, Row
from ..blocks.reduce.rows import Program, broadcast, piece_length, plan_rows
from ..blocks.reduce.sums import SUM

# Plans a GEMM for each piece, from x (piece, row, k), the weight (piece, column, k), y and the precision.
Batched = Callable[[Plan, Tensor, Tensor, Tensor, str], None]

DEEP = 1 << 15  # inputs: no network's layer has so many
_FEW_RESULTS = 16  # of a deep product, which may each read their operands from the cache
_SHORTEST_PIECE, _TILE = 2048, 128  # of k, to pay for its partial sums; about the side of a GEMM's tile
_DOT = Reduction((0.0,), SUM.combine, lambda total, factors: (lang.fma(factors[0], factors[1], total[0]),))


def refuse_thin(problem: Linear, _device: DeviceInfo) -> str | None:
    if 1 in problem.y.shape or (problem.x.shape[1] >= DEEP and problem.y.size <= _FEW_RESULTS):
        return None
    return "neither operand is a vector"


def _total(row: Row) -> Values:
    """Of the factors a and b, or of partial sums, which come without a b."""

    def factors(e: Elements) -> Values:
        return (e.a, e.b) if "b" in row.tiling.names else (e.a,)

    return row.reduce(_DOT if "b" in row.tiling.names else SUM, factors)


def _leave_partial(row: Row, _scalars: Any) -> None:
    row.record({"y": _total(row)[0]})


@functools.lru_cache(256)
def _finisher(epilogue: Epilogue) -> Program:
    def finish(row: Row, scalars: Any) -> None:
        (total,), first = _total(row), row.first
        total = total + first.bias if "bias" in row.tiling.names else total
        row.record({"y": epilogue.apply(total, first.residual if epilogue.has_residual else None, scalars)})

    return finish


def _plan_sums(problem: Linear, plan: Plan, family: str, a: Tensor, b: Tensor | None) -> None:
    """Over the last axis of (row, column, k), in pieces if that is long, and through the epilogue into y."""
    while (span := piece_length(plan, family, a, 2)) < a.shape[2]:
        partials = plan.scratch((*a.shape[:2], ceil_div(a.shape[2], span)), order=memory_order(a))
        plan_rows(plan, family, _leave_partial, range(2, 3), {"a": a, "b": b}, {"y": partials}, span=span)
        a, b = partials, None
    bias = problem.bias and problem.bias.pick([None, 0, None])
    y, residual = problem.y.pick([0, 1, None]), problem.residual and problem.residual.pick([0, 1, None])
    finish = _finisher(Epilogue(problem.activation.function, residual is not None))
    inputs = {"a": a, "b": b, "bias": bias, "residual": residual}
    plan_rows(plan, family, finish, range(2, 3), inputs, {"y": y}, problem.activation.parameters, span=0)


def plan_thin(family: str, problem: Linear, plan: Plan) -> None:
    x, weight = problem.x.pick([0, None, 1]), problem.weight.pick([None, 0, 1])
    matrix, vector = (x, weight) if x.size >= weight.size else (weight, x)
    _plan_sums(problem, plan, family, broadcast(matrix, (*problem.y.shape, x.shape[2])), vector)


def _count_pieces(problem: Linear, device: DeviceInfo) -> int:
    """Enough for two tiles on each compute unit, and for no sum to drift."""
    (rows, columns), depth = problem.y.shape, problem.x.shape[1]
    filling = 2 * device.compute_units // (ceil_div(rows, _TILE) * ceil_div(columns, _TILE) or 1)
    return max(min(filling, depth // _SHORTEST_PIECE), ceil_div(2 * depth, DEEPEST))


def refuse_deep(problem: Linear, device: DeviceInfo) -> str | None:
    if problem.x.shape[1] < DEEP or _count_pieces(problem, device) < 2:
        return "whole sums fill the device"
    return None


def plan_deep(family: str, plan_batched: Batched, problem: Linear, plan: Plan) -> None:
    depth = problem.x.shape[1]
    span = round_up(depth // _count_pieces(problem, plan.device), _TILE)
    whole, partials = depth // span, plan.scratch((ceil_div(depth, span), *problem.y.shape))
    for first, stop in (0, whole), (whole, partials.shape[0]):  # the second is a shorter piece, if any
        if first < stop:
            x, weight = (
                matrix.cut(1, first * span, min(stop * span, depth)).split(1, stop - first).pick([1, 0, 2])
                for matrix in (problem.x, problem.weight)
            )
            plan_batched(plan, x, weight, partials.cut(0, first, stop), problem.precision)
    _plan_sums(problem, plan, family, partials.pick([1, 2, 0]), None)
