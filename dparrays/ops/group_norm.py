"""Group normalization, its statistics and its gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..activations import Activation, parse_activation, parse_differentiable
from ..dispatch import Call
from ..dtypes import FLOAT_TYPES, QUANTIZED_TYPES, type_name
from ..kernels.norm import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..layout import Layout
from ..problems import GroupNorm, GroupNormBackward
from . import arguments
from .arguments import ActivationLike, Array
from .declaration import Declaration, Kept, Named, Options
from .results import Gradients, Wanted
from .statistics import STATS, GroupStats, collect_stats, given_stats, stats_names

_STATS, _SAVED = stats_names("stats"), stats_names("saved")
_TYPES = (*FLOAT_TYPES, *QUANTIZED_TYPES)


def group_norm(
    x: Array,
    groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    stats: GroupStats | None = None,
    return_stats: bool = False,
    lengths: Array | None = None,
    residual: Array | None = None,
    activation: ActivationLike = None,
    dtype: Any = None,
    out_scale: float | None = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`.

    Mean and variance are those of each sample's group of consecutive channels, unless `stats`
    gives them. With `return_stats` the result is `(y, stats)`. `out=x` works in place. `lengths`
    limits each sample's first spatial axis: what lies beyond is not read, and comes out zero.
    `x` and `dtype` may be int8 or uint8; such a result is divided by `out_scale`, rounded and saturated.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.group_norm(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).round(3)
    array([[-1.,  1., -1.,  1.]])
    """
    return GROUP_NORM(locals())


def group_stats(
    x: Array, groups: int, *, lengths: Array | None = None, layout: str | None = None
) -> GroupStats:
    """The statistics that `group_norm` would use: float32, or float64 if `x` is.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.group_stats(np.array([[1.0, 3.0, 10.0, 30.0]]), 2).mean
    array([[ 2., 20.]])
    """
    return GROUP_STATS(locals())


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
    lengths: Array | None = None,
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
    return GROUP_NORM_BACKWARD(locals())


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
        count = call.result("count", shape, dtype="int64")
    else:
        moments, count = plan.scratch((3, *shape)), plan.scratch(shape, "int64")
    if "lengths" not in call.specs:
        return GroupNorm(x, groups, moments, count)
    if not layout.spatial_rank:
        raise ValueError(f"lengths need a spatial axis, but x has shape {call.given('x').shape}")
    steps = x.shape[-layout.spatial_rank]
    return GroupNorm(x, groups, moments, count, call.lengths(batch, steps), steps)


def _state_normalization(
    call: Call, options: Options, return_stats: bool, activation: Activation, layout: Layout
) -> GroupNorm:
    problem, given = _state_groups(call, options.groups, layout, return_stats), None
    for names in (_SAVED, _STATS):  # constants win over saved statistics
        if names[0] in call.specs:
            given = given_stats(call, names, problem.count.shape)
    return replace(
        problem,
        weight=call.optional("weight", problem.x.shape[1:2], "one value for each channel"),
        bias=call.optional("bias", problem.x.shape[1:2], "one value for each channel"),
        residual=arguments.image_operand(call, layout, "residual", problem.x.shape),
        given=given,
        eps=arguments.real("eps", options.eps),
        activation=activation,
    )


def _state_statistics(call: Call, options: Options) -> GroupNorm:
    return _state_groups(call, options.groups, arguments.image_layout(call, options.layout, 0), True)


def _result_type(call: Call, dtype: Any) -> str:
    out = call.specs.get("out")
    if dtype is None:
        return out.dtype if out else call.dtype
    try:
        name = type_name(dtype)
    except TypeError:
        name = repr(dtype)
    if name not in _TYPES:
        raise TypeError(f"dtype must be one of {', '.join(_TYPES)}, not {name}")
    if out and out.dtype != name:
        raise TypeError(f"out must have the type that dtype names, {name}, not {out.dtype}")
    if not call.can_hold(name):
        raise TypeError(f"dtype is {name}, which arrays like x on {call.place.label} cannot have")
    return name


def _state_forward(call: Call, options: Options) -> GroupNorm:
    layout, dtype = arguments.image_layout(call, options.layout, 0), _result_type(call, options.dtype)
    wanted, scale = arguments.flag("return_stats", options.return_stats), 1.0
    if options.out_scale is not None:
        scale = arguments.real("out_scale", options.out_scale)
        if dtype not in QUANTIZED_TYPES or scale in (0, math.inf):
            raise ValueError(
                f"out_scale must be above 0 and finite, for an int8 or uint8 result, not {scale} for {dtype}"
            )
    problem = _state_normalization(call, options, wanted, parse_activation(options.activation), layout)
    return replace(problem, y=arguments.image_result(call, layout, problem.x.shape, dtype), out_scale=scale)


def _state_backward(call: Call, options: Options) -> GroupNormBackward:
    layout, wanted = arguments.image_layout(call, options.layout, 0), Wanted(call, None, _DIFFERENTIABLE)
    forward = _state_normalization(call, options, False, parse_differentiable(options.activation), layout)
    order = layout.order_of(call.given("x"))
    x_grad, residual_grad = wanted.gradient("x", order), wanted.gradient("residual", order)
    return GroupNormBackward(
        forward=forward,
        grad=layout.canonical(call.shaped("grad", call.given("x").shape, "that of x")),
        x_grad=x_grad and layout.canonical(x_grad),
        weight_grad=wanted.gradient("weight"),
        bias_grad=wanted.gradient("bias"),
        residual_grad=residual_grad and layout.canonical(residual_grad),
        constant_stats="stats.mean" in call.specs,
    )


def _collect(results: Named, arguments: Named) -> Any:
    y, stats = results["out"] if "out" in results else arguments["out"], arguments["stats"]
    if not arguments["return_stats"]:
        return y
    return y, collect_stats(
        results if stats is None or stats.count is None else results | {"count": stats.count}
    )


_DIFFERENTIABLE = ("x", "weight", "bias", "residual")

GROUP_STATS = Declaration(
    group_stats,
    _state_statistics,
    IMPLEMENTATIONS,
    collect=lambda results, _: collect_stats(results),
    image_types=_TYPES,
)
GROUP_NORM = Declaration(
    group_norm,
    _state_forward,
    IMPLEMENTATIONS,
    bundles={"stats": STATS},
    collect=_collect,
    kept=Kept("return_stats", ("moments", "count"), collect_stats),
    in_place=("x", "residual"),
    image_types=_TYPES,
)
GROUP_NORM_BACKWARD = GROUP_NORM.declare_backward(
    group_norm_backward,
    _state_backward,
    BACKWARD_IMPLEMENTATIONS,
    of=_DIFFERENTIABLE,
    bundles={"saved": STATS},
)
