"""Layer norm and RMS norm as row programs. The formulas are those of group norm, with a row for a group.

    forward   reduce x to a pivot, then x - pivot and its square;  write y
    backward  the same;  reduce g * weight and g * weight * z;  write dx, and record the statistics
              a second launch sums g and g * z over the rows, for the bias and the weight

The RMS norm has no pivot, mean or level. Each array is read or written once, and x and the gradient once more
for the parameters. A CPU first tries a pivot of zero and plain sums, which nearly always will do.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Vec
from ...layout import Tensor, memory_order
from ...planning.plan import Plan
from ...problems import Backward, RowNorm
from ...scalars.activations import ActivationFunction
from ..blocks.reduce import Values
from ..blocks.reduce.axes import plan_reduction
from ..blocks.reduce.moments import Moments, Standardizer, Statistics, range_for
from ..blocks.reduce.row import Elements, Row
from ..blocks.reduce.rows import plan_rows
from ..blocks.reduce.sums import SUM, can_overflow, factors, is_finite, quotients, sums_of_products


class _Scalars(NamedTuple):
    eps: Any
    share: Any  # one over a row's length
    activation: tuple[Any, ...]


class _Norm(NamedTuple):
    """The programs, and what they are compiled for."""

    moments: Moments
    centred: bool
    given: tuple[str, ...]  # the inputs that the call has
    activation: ActivationFunction
    wide: bool  # whether sums of gradients may overflow

    def measure(self, row: Row, s: _Scalars) -> Standardizer:
        def about(pivot: Vec, moments: Moments) -> Statistics:
            sums = row.reduce(moments.reduction, lambda e: moments.deviations(e.x, pivot))
            sums = tuple(total if self.centred or i % 2 else lang.splat(0.0) for i, total in enumerate(sums))
            return moments.statistics(sums, row.count, pivot)

        def quickly() -> tuple[Values, Any]:
            found = about(lang.splat(0.0), Moments((1.0,)))
            will_do = is_finite(found.var) & (found.mean * found.mean <= 4.0 * found.var)
            return tuple(found.standardizer(s.eps)), will_do

        def carefully() -> Values:
            (mean,) = row.reduce(SUM, lambda e: (e.x * s.share,)) if self.centred else (lang.splat(0.0),)
            return tuple(about(lang.where(is_finite(mean), mean, 0.0), self.moments).standardizer(s.eps))

        return Standardizer(*row.attempt(quickly, carefully))

    def scaled(self, e: Elements, value: Vec) -> Vec:
        return value * e.weight if "weight" in self.given else value

    def before_activation(self, e: Elements, z: Vec) -> Vec:
        y = (
            lang.fma(z, e.weight if "weight" in self.given else 1.0, e.bias)
            if "bias" in self.given
            else self.scaled(e, z)
        )
        return y + e.residual if "residual" in self.given else y

    def g_and_z(self, e: Elements, standardizer: Standardizer, s: _Scalars) -> tuple[Vec, Vec]:
        z = standardizer.z(e.x)
        return e.grad * self.activation.slope(self.before_activation(e, z), s.activation), z

    def forward(self, row: Row, s: _Scalars) -> None:
        standardizer = self.measure(row, s)
        value, before = self.activation.value, self.before_activation
        row.write(lambda e: {"y": value(before(e, standardizer.z(e.x)), s.activation)})

    def backward(self, row: Row, s: _Scalars) -> None:
        def means(wide: bool) -> Values:
            def summands(e: Elements) -> Values:
                g, z = self.g_and_z(e, standardizer, s)
                return factors(self.scaled(e, g), z, wide)

            return quotients(row.reduce(sums_of_products(wide), summands), wide, lang.splat(row.count))

        def quickly() -> tuple[Values, Any]:
            level, slope = means(False)
            return (level, slope), is_finite(level) & is_finite(slope)

        def gradients(e: Elements) -> dict[str, Vec]:
            g, z = self.g_and_z(e, standardizer, s)
            dz = lang.fma(-z, slope, self.scaled(e, g) - level if self.centred else self.scaled(e, g))
            return {"x_grad": dz * standardizer.scale, "residual_grad": g}

        standardizer = self.measure(row, s)
        level, slope = row.attempt(quickly, lambda: means(self.wide))
        row.write(gradients)
        row.record(standardizer._asdict())

    def parameter_summands(self, e: Elements, s: _Scalars) -> Values:
        standardizer = Standardizer(*(getattr(e, name) for name in Standardizer._fields))
        return factors(*self.g_and_z(e, standardizer, s), self.wide)

    def parameter_gradients(self, sums: Values, _s: _Scalars) -> dict[str, Vec]:
        return dict(zip(("bias_grad", "weight_grad"), quotients(sums, self.wide), strict=True))


def _along_rows(problem: RowNorm, parameter: Tensor | None) -> Tensor | None:
    axes = problem.axes
    return parameter and parameter.pick(
        [axes.index(a) if a in axes else None for a in range(len(problem.x.shape))]
    )


def _prepare(problem: RowNorm, plan: Plan) -> tuple[_Norm, dict[str, Tensor | None], _Scalars]:
    x, length = problem.x, max(math.prod(problem.x.shape[axis] for axis in problem.axes), 1)
    weight, bias = _along_rows(problem, problem.weight), _along_rows(problem, problem.bias)
    inputs = {"x": x, "weight": weight, "bias": bias, "residual": problem.residual}
    norm = _Norm(
        moments=Moments.of(x, plan.real),
        centred=problem.centred,
        given=tuple(name for name, tensor in inputs.items() if tensor),
        activation=problem.activation.function,
        wide=can_overflow(x, problem.y),
    )
    return norm, inputs, _Scalars(float(problem.eps), 1 / length, problem.activation.parameters)


def plan_forward(family: str, problem: RowNorm, plan: Plan) -> None:
    if not problem.x.size:
        return
    with range_for(plan, problem.x, problem.eps):
        norm, inputs, scalars = _prepare(problem, plan)
        outputs, passes = {"y": problem.y}, 1 + norm.centred
        plan_rows(plan, family, norm.forward, problem.axes, inputs, outputs, scalars, reductions=passes)


def plan_backward(family: str, problem: Backward[RowNorm], plan: Plan) -> None:
    forward, x = problem.forward, problem.forward.x
    each_row = [1 if axis in forward.axes else size for axis, size in enumerate(x.shape)]
    gradients = {name: _along_rows(forward, getattr(problem, name)) for name in ("weight_grad", "bias_grad")}
    with range_for(plan, x, forward.eps):
        norm, inputs, scalars = _prepare(forward, plan)
        inputs["grad"], names = forward.y, Standardizer._fields if any(gradients.values()) else ()
        statistics = {name: plan.scratch(each_row, order=memory_order(x)) for name in names}
        if x.size:
            outputs = {"x_grad": problem.x_grad, "residual_grad": problem.residual_grad, **statistics}
            axes, passes = forward.axes, 2 + norm.centred
            plan_rows(plan, family, norm.backward, axes, inputs, outputs, scalars, reductions=passes)
        if statistics:
            steps = sums_of_products(norm.wide), norm.parameter_summands, norm.parameter_gradients
            plan_reduction(plan, family, *steps, inputs | statistics, gradients, scalars)
