"""Group normalization, its statistics and its gradient."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..activations import parse_activation
from ..dispatch import Call, Operation
from ..kernels.group_norm import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..layout import Layout, Tensor
from ..problems import GivenStats, GroupNorm, GroupNormBackward
from . import arguments
from .arguments import ActivationLike, Array
from .results import Gradients, GroupStats

_STATS, _SAVED = ([f"{name}.{field}" for field in GivenStats._fields] for name in ("stats", "saved"))


def group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    stats: GroupStats | None = None,
    return_stats: bool = False,
    residual: Array | None = None,
    activation: ActivationLike = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`.

    Mean and variance are those of each sample's group of consecutive channels, unless `stats`
    gives them. With `return_stats` the result is `(y, stats)`. `out=x` works in place.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.group_norm(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(3)
    array([[-1.,  1., -1.,  1.]])
    """
    operands = [x, weight, bias, residual, *_stats_operands("stats", stats), out]
    results = _forward(operands, groups, eps, return_stats, activation, layout)
    y = results.get("out", out)
    if not return_stats:
        return y
    used = _collect_stats(results)
    return y, used if stats is None or stats.count is None else replace(used, count=stats.count)


def group_stats(x: Array, groups: int, *, layout: str | None = None) -> GroupStats:
    """The statistics that `group_norm` would use: float32, or float64 if `x` is.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.group_stats(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).mean
    array([[ 2., 20.]])
    """
    return _collect_stats(_statistics([x], groups, layout))


def group_norm_backward(
    grad: Array,
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    stats: GroupStats | None = None,
    saved: GroupStats | None = None,
    residual: Array | None = None,
    activation: ActivationLike = None,
    layout: str | None = None,
) -> Gradients:
    """The gradients of `group_norm`, given `grad`, that of its result, and its own arguments.

    `stats` are constants, as in the forward pass. `saved` takes what `return_stats` gave, and
    only spares working it out again.

    >>> import numpy as np, dparrays as dpa
    >>> x = np.array([[0.0, 1.0, 2.0, 3.0]])
    >>> dpa.group_norm_backward(np.array([[1.0, 0.0, 0.0, 0.0]]), x, 1).x.round(3)
    array([[ 0.268, -0.358, -0.089,  0.179]])
    """
    known = *_stats_operands("stats", stats), *_stats_operands("saved", saved)
    results = _backward([x, weight, bias, residual, *known, grad], groups, eps, activation, layout)
    return Gradients(**{name.removesuffix(" gradient"): array for name, array in results.items()})


def _stats_operands(name: str, stats: object) -> tuple[Any, Any, Any]:
    if stats is None:
        return None, None, None
    if not isinstance(stats, GroupStats):
        raise TypeError(f"{name} must be a GroupStats, not {type(stats).__name__}")
    if stats.mean is None or stats.var is None:
        raise TypeError(f"{name} must hold arrays as its mean and var, not None")
    # A remainder is dropped if the mean has since been replaced by another kind of array.
    kept = type(stats._remainder) is type(stats.mean) and stats._remainder.shape == stats.mean.shape
    return stats.mean, stats._remainder if kept else None, stats.var


def _collect_stats(results: dict[str, Any]) -> GroupStats:
    moments = results["moments"]
    return GroupStats(moments[0], moments[2], results["count"], _remainder=moments[1])


def _state_groups(call: Call, groups: object, layout: Layout, return_stats: bool) -> GroupNorm:
    x, groups = layout.canonical(call.required("x")), arguments.integer("groups", groups, 1)
    batch, channels = x.shape[:2]
    if channels == 0:
        raise ValueError(f"x must have at least one channel, not shape {call.given('x').shape}")
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, but is {groups}")
    shape, plan = (batch, groups), call.plan
    if return_stats:
        moments = call.result("moments", (3, *shape), dtype=plan.real)
        return GroupNorm(x, groups, moments, call.result("count", shape, dtype="int64"))
    return GroupNorm(x, groups, plan.scratch((3, *shape)), plan.scratch(shape, "int64"))


def _state_normalization(
    call: Call, groups: object, eps: object, return_stats: bool, activation: object, layout: Layout
) -> GroupNorm:
    problem, given = _state_groups(call, groups, layout, return_stats), None
    shape, meaning = problem.count.shape, "one value for each sample and group"
    for mean, remainder, var in (_SAVED, _STATS):  # constants win over saved statistics
        if mean in call.specs:
            given = GivenStats(
                call.shaped(mean, shape, meaning),
                call.optional(remainder, shape, meaning),
                call.shaped(var, shape, meaning),
            )
    return replace(
        problem,
        weight=call.optional("weight", problem.x.shape[1:2], "one value for each channel"),
        bias=call.optional("bias", problem.x.shape[1:2], "one value for each channel"),
        residual=arguments.image_operand(call, layout, "residual", problem.x.shape),
        given=given,
        eps=arguments.real("eps", eps),
        activation=parse_activation(activation),
    )


def _state_statistics(call: Call, groups: object, layout_name: object) -> GroupNorm:
    return _state_groups(call, groups, arguments.image_layout(call, layout_name, 2), True)


def _state_forward(
    call: Call, groups: object, eps: object, return_stats: object, activation: object, layout_name: object
) -> GroupNorm:
    layout, wanted = (
        arguments.image_layout(call, layout_name, 2),
        arguments.flag("return_stats", return_stats),
    )
    problem = _state_normalization(call, groups, eps, wanted, activation, layout)
    return replace(problem, y=arguments.image_result(call, layout, problem.x.shape))


def _state_backward(
    call: Call, groups: object, eps: object, activation: object, layout_name: object
) -> GroupNormBackward:
    layout = arguments.image_layout(call, layout_name, 2)
    forward = _state_normalization(call, groups, eps, False, activation, layout)

    def gradient(name: str, order: tuple[int, ...] | None = None) -> Tensor | None:
        if name not in call.specs:
            return None
        return call.result(f"{name} gradient", call.given(name).shape, order, call.given(name).dtype)

    residual_grad = gradient("residual", layout.order_of(call.given("x")))
    return GroupNormBackward(
        forward=forward,
        grad=layout.canonical(call.shaped("grad", call.given("x").shape, "that of x")),
        x_grad=arguments.image_result(call, layout, forward.x.shape, "x gradient"),
        weight_grad=gradient("weight"),
        bias_grad=gradient("bias"),
        residual_grad=residual_grad and layout.canonical(residual_grad),
        constant_stats="stats.mean" in call.specs,
    )


_OPERANDS = ("x", "weight", "bias", "residual", *_STATS)
_statistics = Operation("group_stats", ("x",), _state_statistics, IMPLEMENTATIONS)
_forward = Operation("group_norm", (*_OPERANDS, "out"), _state_forward, IMPLEMENTATIONS, ("x", "residual"))
_backward = Operation(
    "group_norm_backward", (*_OPERANDS, *_SAVED, "grad"), _state_backward, BACKWARD_IMPLEMENTATIONS
)
