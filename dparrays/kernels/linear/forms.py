"""Other forms of a product, which suit the GEMM block better on every device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ... import language as lang
from ...language import Array, NdItem
from ...layout import Tensor
from ...planning.plan import Plan, ceil_div, round_up
from ...problems import INT8_BLOCK, Linear
from ...scalars.activations import IDENTITY
from ..blocks.epilogue import Target
from ..blocks.gemm.thin import plan_sum, plan_thin

Planner = Callable[[Linear, Plan], None]

FEW = 16  # rows or columns, up to which a product may be thin
_MIRRORED = 8  # adjacent results, by one item
_SPAN_MULTIPLE = 64  # of a piece's k: whole blocks in every kernel


def target_of(problem: Linear) -> Target:
    bias = problem.bias
    bias = bias and bias.view((*problem.y.shape[:2], bias.size), (0, 0, *bias.strides))
    return Target(problem.y, bias, problem.residual, problem.activation)


def is_transposed(matrices: Tensor) -> bool:
    """Whether k is their slower axis."""
    return abs(matrices.strides[1]) < abs(matrices.strides[2])


def has_few_columns(problem: Linear) -> bool:
    """Rather than few rows, so that x is the matrix of a thin product."""
    _, rows, columns = problem.y.shape
    return columns < rows and (columns == 1 or rows > FEW)


def plan_as_thin(family: str, problem: Linear, plan: Plan) -> None:
    if has_few_columns(problem) and not problem.paired:
        plan_thin(plan, family, problem.weight, problem.x, target_of(problem).pick([0, 2, 1]))
    else:
        plan_thin(plan, family, problem.x, problem.weight, target_of(problem))


def _every_other(x: Tensor, axis: int, first: int) -> Tensor:
    pairs = x.split(axis, x.shape[axis] // 2).cut(axis + 1, first, first + 1)
    return pairs.pick([a for a in range(len(pairs.shape)) if a != axis + 1])


def unpaired(planner: Planner) -> Planner:
    """For a kernel that takes no pairs: the residuals are a product of their own."""

    def plan_halves(problem: Linear, plan: Plan) -> None:
        def half(first: int) -> Linear:
            bias = problem.bias and _every_other(problem.bias, 0, first)
            weight, scales = (t and _every_other(t, 1, first) for t in (problem.weight, problem.scales))
            assert weight
            return replace(problem, weight=weight, scales=scales, bias=bias, paired=False)

        if problem.paired:
            residual = plan.scratch(problem.y.shape, problem.y.dtype)
            planner(replace(half(1), y=residual, activation=IDENTITY), plan)
            problem = replace(half(0), residual=residual)
        planner(problem, plan)

    return plan_halves


def plan_split(family: str, planner: Planner, problem: Linear, plan: Plan, wanted: int, longest: int) -> None:
    """Split K: a batch of about the `wanted` pieces of k, none over the `longest`, and their sum."""
    batch, _, depth = problem.x.shape
    fewest = ceil_div(depth, longest)
    if fewest == 1 and (batch > 1 or wanted < 2):
        planner(problem, plan)
        return
    counts = range(max(wanted, fewest), max(wanted // 2, fewest - 1), -1)  # even ones need one launch less
    pieces = next((n for n in counts if depth % (n * _SPAN_MULTIPLE) == 0), counts[0])
    span = round_up(ceil_div(depth, pieces), _SPAN_MULTIPLE)
    whole, partials = depth // span, plan.scratch((ceil_div(depth, span), *problem.y.shape))
    for index in range(batch):
        for first, stop in (0, whole), (whole, partials.shape[0]):  # the second is a shorter piece, if any
            if first < stop:
                x, weight = (
                    t.cut(0, index, index + 1).cut(2, first * span, min(stop * span, depth))
                    for t in (problem.x, problem.weight)
                )
                x, weight = (t.split(2, stop - first).pick([2, 1, 3]) for t in (x, weight))
                y = partials.cut(0, first, stop).cut(1, index, index + 1).pick([0, 2, 3])
                scales = problem.scales and problem.scales.view(
                    (stop - first, weight.shape[1], ceil_div(weight.shape[2], INT8_BLOCK)),
                    (span // INT8_BLOCK, problem.scales.strides[1], 1),
                    first * span // INT8_BLOCK,
                )
                planner(Linear(x, weight, y, precision=problem.precision, scales=scales), plan)
    plan_sum(plan, family, partials, target_of(problem))


@lang.kernel
def mirror(item: NdItem, y: Array) -> None:
    side, runs = y.shape[0], lang.blocks_in(y.shape[0], _MIRRORED)
    for index in range(item.get_global_id(0), side * runs, item.get_global_range(0)):
        run, row = lang.div_mod(index, side)
        for column in range(run * _MIRRORED, min((run + 1) * _MIRRORED, row)):
            y.at(row, column)[0] = y.at(column, row)[0]


def plan_mirror(problem: Linear, plan: Plan) -> None:
    """Completes a symmetric product, of which sums of outer products make only the upper triangle."""
    if problem.x == problem.weight:
        plan.launch_items(mirror, ceil_div(problem.y.size, _MIRRORED), sizes=problem.y.pick([1, 2]).array())
