"""Group normalization, its statistics and its gradient. Batch norm shares the statement."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..dtypes import FLOAT_TYPES, QUANTIZED_TYPES, type_name
from ..kernels.norm import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..layout import Layout
from ..problems import GivenStats, GroupNorm, GroupNormBackward
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments, integers
from .arguments import ActivationLike, Array
from .declaration import Declaration, Kept, Named, Options, only_result
from .results import OF_A_LAYER, Gradients, Wanted
from .statistics import STATS, GroupStats, collect_stats, given_stats, stats_names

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


def group_norm_backward(grad: Array, *args: Any, saved: GroupStats | None = None, **kwargs: Any) -> Gradients:
    """The gradients of `group_norm`, given `grad`, that of its result, and its own arguments.

    `stats` are constants, as in the forward pass. `saved` takes what `return_stats` gave, and
    only spares working it out again.

    >>> import numpy as np, dparrays as dpa
    >>> x = np.array([[0.0, 1.0, 2.0, 3.0]])
    >>> dpa.group_norm_backward(np.array([[1.0, 0.0, 0.0, 0.0]]), x, 1).x.round(3)
    array([[ 0.268, -0.358, -0.089,  0.179]])
    """
    return GROUP_NORM_BACKWARD.call_with(grad, *args, saved=saved, **kwargs)


def _state_groups(call: Call, options: Options, returns_stats: bool) -> tuple[GroupNorm, Layout]:
    """The statistics alone. Without `groups` among the options, each channel of the whole batch is one."""
    x, layout = arguments.image(call, options.layout, least_spatial=0)
    (batch, channels), across_batch = x.shape[:2], not hasattr(options, "groups")
    if not channels:
        raise ValueError(f"x must have at least one channel, not shape {call.given('x').shape}")
    groups = channels if across_batch else arguments.integer("groups", options.groups, 1)
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, but is {groups}")
    shape = (groups,) if across_batch else (batch, groups)
    rows, plan = (len(GivenStats._fields), *shape), call.plan
    moments = call.result("moments", rows, dtype=plan.real) if returns_stats else plan.scratch(rows)
    count = call.result("count", shape, dtype="int64") if returns_stats else plan.scratch(shape, "int64")
    if across_batch:
        return GroupNorm(
            x, groups, moments.pick([0, None, 1]), count.pick([None, 0]), across_batch=True
        ), layout
    if "lengths" not in call.specs:
        return GroupNorm(x, groups, moments, count), layout
    if not layout.spatial_rank:
        raise ValueError(f"lengths need a spatial axis, but x has shape {call.given('x').shape}")
    steps = x.shape[-layout.spatial_rank]
    return GroupNorm(x, groups, moments, count, integers.lengths(call, batch, steps), steps), layout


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


def _out_scale(given: object, dtype: str) -> float:
    scale = 1.0 if given is None else arguments.real("out_scale", given)
    if given is not None and (dtype not in QUANTIZED_TYPES or scale in (0, math.inf)):
        raise ValueError(
            f"out_scale must be above 0 and finite, for an int8 or uint8 result, not {scale} for {dtype}"
        )
    return scale


def state_norm(backward: bool, call: Call, options: Options) -> GroupNorm | GroupNormBackward:
    returns_stats = not backward and arguments.flag("return_stats", options.return_stats)
    (groups, layout), given = _state_groups(call, options, returns_stats), None
    if "kept" in call.specs:
        moments = call.given("kept").pick([0, None, 1] if groups.across_batch else range(3))
        given = GivenStats(*(moments.cut(0, i, i + 1).pick([1, 2]) for i in range(len(GivenStats._fields))))
    for argument in ("saved", "stats"):  # constants win over saved statistics
        if (names := stats_names(argument))[0] in call.specs:
            given = given_stats(call, names, groups.count.shape[groups.across_batch :])
    shape = groups.x.shape
    forward = replace(
        groups,
        weight=call.optional("weight", shape[1:2], "one value for each channel"),
        bias=call.optional("bias", shape[1:2], "one value for each channel"),
        residual=arguments.image_operand(call, layout, "residual", shape),
        given=given,
        eps=arguments.real("eps", options.eps),
        activation=parse_activation(options.activation),
    )
    if backward:
        found = Wanted(call).of_layer(layout.order_of(call.given("x")), layout.canonical)
        grad = layout.canonical(call.shaped("grad", call.given("x").shape, "that of x"))
        return GroupNormBackward(forward, **found, grad=grad, constant_stats="stats.mean" in call.specs)
    if groups.across_batch:
        return replace(forward, y=arguments.image_result(call, layout, shape))
    dtype = _result_type(call, options.dtype)
    scale = _out_scale(options.out_scale, dtype)
    return replace(forward, y=arguments.image_result(call, layout, shape, dtype), out_scale=scale)


def collect_norm(results: Named, arguments: Named) -> Any:
    y, given = only_result(results, arguments), arguments["stats"]
    if not arguments["return_stats"]:
        return y
    count = None if given is None or isinstance(given, (tuple, list)) else given.count
    return y, collect_stats(results if count is None else results | {"count": count})


KEPT_STATS = Kept("return_stats", ("moments", "count"))
GROUP_STATS = Declaration(
    group_stats,
    lambda call, options: _state_groups(call, options, returns_stats=True)[0],
    IMPLEMENTATIONS,
    collect=lambda results, _: collect_stats(results),
    image_types=_TYPES,
)
GROUP_NORM = Declaration(
    group_norm,
    partial(state_norm, False),
    IMPLEMENTATIONS,
    bundles={"stats": STATS},
    collect=collect_norm,
    kept=KEPT_STATS,
    in_place=("x", "residual"),
    image_types=_TYPES,
)
GROUP_NORM_BACKWARD = GROUP_NORM.declare_backward(
    group_norm_backward,
    partial(state_norm, True),
    BACKWARD_IMPLEMENTATIONS,
    of=OF_A_LAYER,
    reads={"moments": "kept"},
    bundles={"saved": STATS},
)
