"""What group norm and batch norm have in common, once each has said what its groups are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..layout import Layout, Shape, Tensor
from ..problems import GivenStats, GroupNorm, GroupNormBackward
from ..runtime import Call
from ..scalars.activations import Activation, parse_differentiable
from . import arguments
from .declaration import Kept, Named, Options, only_result
from .results import Wanted
from .statistics import collect_stats, given_stats, stats_names

DIFFERENTIABLE = ("x", "weight", "bias", "residual")
KEPT = Kept("return_stats", ("moments", "count"), collect_stats)

_EACH_CHANNEL = "one value for each channel"


def image(call: Call, layout: Layout) -> Tensor:
    x = layout.canonical(call.required("x"))
    if x.shape[1] == 0:
        raise ValueError(f"x must have at least one channel, not shape {call.given('x').shape}")
    return x


def statistics(call: Call, shape: Shape, returned: bool) -> tuple[Tensor, Tensor]:
    """Room for the moments and the counts of groups of this shape."""
    plan, rows = call.plan, (len(GivenStats._fields), *shape)
    if returned:
        return call.result("moments", rows, dtype=plan.real), call.result("count", shape, dtype="int64")
    return plan.scratch(rows), plan.scratch(shape, "int64")


def _given(call: Call, groups: GroupNorm) -> GivenStats | None:
    given, shape = None, groups.count.shape
    for argument in ("saved", "stats"):  # constants win over saved statistics
        if (names := stats_names(argument))[0] in call.specs:
            given = given_stats(call, names, shape[1:] if groups.across_batch else shape)
    return given


def forward(
    call: Call, options: Options, layout: Layout, groups: GroupNorm, activation: Activation, y: Tensor | None
) -> GroupNorm:
    return replace(
        groups,
        y=y,
        weight=call.optional("weight", groups.x.shape[1:2], _EACH_CHANNEL),
        bias=call.optional("bias", groups.x.shape[1:2], _EACH_CHANNEL),
        residual=arguments.image_operand(call, layout, "residual", groups.x.shape),
        given=_given(call, groups),
        eps=arguments.real("eps", options.eps),
        activation=activation,
    )


def backward(call: Call, options: Options, layout: Layout, groups: GroupNorm) -> GroupNormBackward:
    problem = forward(call, options, layout, groups, parse_differentiable(options.activation), None)
    wanted, order = Wanted(call, None, DIFFERENTIABLE), layout.order_of(call.given("x"))
    x_grad, residual_grad = wanted.gradient("x", order), wanted.gradient("residual", order)
    return GroupNormBackward(
        forward=problem,
        grad=layout.canonical(call.shaped("grad", call.given("x").shape, "that of x")),
        x_grad=x_grad and layout.canonical(x_grad),
        weight_grad=wanted.gradient("weight"),
        bias_grad=wanted.gradient("bias"),
        residual_grad=residual_grad and layout.canonical(residual_grad),
        constant_stats="stats.mean" in call.specs,
    )


def collect(results: Named, arguments: Named) -> Any:
    y = only_result(results, arguments)
    if not arguments["return_stats"]:
        return y
    given = arguments["stats"]
    count = None if given is None or isinstance(given, (tuple, list)) else given.count
    return y, collect_stats(results if count is None else results | {"count": count})
