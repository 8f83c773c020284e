"""The LSTM's backward pass. After the recurrence in reverse, all that is left are products over all steps."""

from __future__ import annotations

from ...layout import Tensor
from ...planning.plan import Plan, round_up
from ...planning.selector import by_family, plan_part
from ...problems import Elementwise, LstmBackward, Projection
from ...scalars.activations import IDENTITY
from ..blocks.copy import elementwise, packed, plan_copy
from ..blocks.gemm.cpu.products import with_adjacent_features
from ..blocks.gemm.outer_products import plan_outer_products
from ..blocks.terms import plan_sums
from . import IMPLEMENTATIONS as FORWARD_IMPLEMENTATIONS
from . import PROJECTION_IMPLEMENTATIONS, backpropagation
from .cell import OLD_H, Sizes
from .cell_gradient import TOTAL_ROWS, Operands
from .cpu_products import VECTORS


def _plan_recurrence(family: str, problem: LstmBackward, record: Tensor, plan: Plan) -> Tensor:
    """Returns the gradient of the gates, having finished those of the state, bias and peepholes."""
    forward, (batch, steps, directions, hidden) = problem.forward, problem.forward.y.shape
    gates = plan.scratch((batch, steps, directions, 4 * hidden))
    totals = plan.scratch((2, batch, directions, TOTAL_ROWS * hidden))
    pitch = round_up(hidden, VECTORS * plan.lanes) if family == "cpu" else hidden
    h, c = (plan.scratch((directions, batch, pitch)).cut(2, 0, hidden) for _ in "hc")
    for given, start in zip((*problem.last_grads, None), (h, c, totals), strict=True):
        plan_copy(plan, given or plan.filled(start.shape), start)
    if not forward.weight_ih:  # they are the gradient of x, also past the lengths
        plan_copy(plan, plan.filled(gates.shape), gates)
    zeros = plan.table([0.0] * hidden, plan.real).view(forward.y.shape, (0, 0, 0, 1))
    operands = Operands(
        record=record.array(),
        grad=(with_adjacent_features(plan, problem.grad) if problem.grad else zeros).array(),
        peephole=(packed(plan, forward.peephole).split(1, 3) if forward.peephole else zeros).array(),
        gates=gates.split(3, 4).array(),
        h=h.array(),
        c=c.array(),
        totals=totals.split(3, TOTAL_ROWS).array(),
        lengths=forward.lengths,
    )
    backpropagate = backpropagation.plan_by_slice if family == "cpu" else backpropagation.plan_by_sequence
    backpropagate(plan, forward.cell, operands, forward.weight_hh, Sizes.of(forward))
    for values, wanted in zip((h, c), problem.first_grads, strict=True):
        if wanted:
            plan_copy(plan, values, wanted)
    for first, wanted in (0, problem.bias_grad), (4 * hidden, problem.peephole_grad):
        if wanted:
            sums = totals.pick([1, 2, 3]).cut(2, first, first + wanted.shape[1])
            plan_sums(plan, family, sums, wanted.pick([None, 0, 1]))
    return gates


def _plan_input(family: str, problem: LstmBackward, gates: Tensor, x_grad: Tensor, plan: Plan) -> None:
    weight, (batch, steps, directions, features) = problem.forward.weight_ih, gates.shape
    shared = x_grad.shape[2] < directions  # then the directions' gradients add
    if weight:
        if shared:
            gates = gates.reshaped((batch, steps, 1, directions * features))
            weight = packed(plan, weight).reshaped((1, directions * features, weight.shape[2]))
        product = Projection(gates, weight.pick([0, 2, 1]), None, problem.forward.lengths, x_grad)
        plan_part(PROJECTION_IMPLEMENTATIONS, product, plan, family)
    elif shared:
        both = Elementwise(gates.cut(2, 0, 1), gates.cut(2, 1, 2), x_grad, IDENTITY)
        plan_part(elementwise.IMPLEMENTATIONS, both, plan, family)
    else:
        plan_copy(plan, gates, x_grad)


def _plan(family: str, problem: LstmBackward, plan: Plan) -> None:
    forward = problem.forward
    assert forward.record is not None
    if not problem.recorded:
        plan_part(FORWARD_IMPLEMENTATIONS, forward, plan, family)
    record = packed(plan, forward.record)
    gates = _plan_recurrence(family, problem, record, plan)
    if problem.x_grad:
        _plan_input(family, problem, gates, problem.x_grad, plan)
    old_h = record.cut(3, OLD_H, OLD_H + 1).pick([0, 1, 2, 4])
    for inputs, weight_grad in (forward.x, problem.weight_ih_grad), (old_h, problem.weight_hh_grad):
        if weight_grad:
            plan_outer_products(plan, family, gates, inputs, forward.lengths, weight_grad)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_tiles", gpu="gpu_sequences")
