"""Group normalization, its statistics and its gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..dtypes import FLOAT_TYPES, QUANTIZED_TYPES, type_name
from ..kernels.norm import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..layout import Layout
from ..problems import GroupNorm, GroupNormBackward
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments, integers, normalization
from .arguments import ActivationLike, Array
from .declaration import Declaration, Options
from .results import Gradients
from .statistics import STATS, GroupStats, collect_stats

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


def _state_groups(call: Call, groups: object, layout: Layout, return_stats: bool) -> GroupNorm:
    x, groups = normalization.image(call, layout), arguments.integer("groups", groups, 1)
    batch, channels = x.shape[:2]
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, but is {groups}")
    moments, count = normalization.statistics(call, (batch, groups), return_stats)
    if "lengths" not in call.specs:
        return GroupNorm(x, groups, moments, count)
    if not layout.spatial_rank:
        raise ValueError(f"lengths need a spatial axis, but x has shape {call.given('x').shape}")
    steps = x.shape[-layout.spatial_rank]
    return GroupNorm(x, groups, moments, count, integers.lengths(call, batch, steps), steps)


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
    activation = parse_activation(options.activation)
    groups = _state_groups(call, options.groups, layout, wanted)
    y = arguments.image_result(call, layout, groups.x.shape, dtype)
    return normalization.forward(call, options, layout, replace(groups, out_scale=scale), activation, y)


def _state_backward(call: Call, options: Options) -> GroupNormBackward:
    layout = arguments.image_layout(call, options.layout, 0)
    return normalization.backward(call, options, layout, _state_groups(call, options.groups, layout, False))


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
    collect=normalization.collect,
    kept=normalization.KEPT,
    in_place=("x", "residual"),
    image_types=_TYPES,
)
GROUP_NORM_BACKWARD = GROUP_NORM.declare_backward(
    group_norm_backward,
    _state_backward,
    BACKWARD_IMPLEMENTATIONS,
    of=normalization.DIFFERENTIABLE,
    bundles={"saved": STATS},
)
