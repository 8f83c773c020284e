"""Normalizations."""

from __future__ import annotations

import math

from ...graph.moving import repeat
from ...graph.nodes import Value, real_type
from ...graph.passes.scales import normalize
from ...graph.reductions import reduced
from ...ops.group_norm import GROUP_NORM
from ...ops.layer_norm import LAYER_NORM, RMS_NORM
from ..table import graph_type, handler
from ..translation import Translation
from .common import axis_in, unless_all


@handler("BatchNormalization")
def batch_norm(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value,
    *running: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    graph, stats, updated = t.graph, running, []
    y = x if spatial and len(x.shape) > 1 else graph.reshape(x, [x.shape[0], math.prod(x.shape[1:])])
    if training_mode:
        axes = 0, *range(2, len(y.shape))
        stats = tuple(
            reduced(graph, graph.cast(y, real_type(x.dtype)), kind, axes, False) for kind in ("mean", "var")
        )
        updated = [
            graph.map("add", graph.map("mul", old, momentum), graph.map("mul", new, 1 - momentum))
            for old, new in zip(running, stats, strict=True)
        ]
    return [
        graph.reshape(normalize(graph, y, stats[0], stats[1], weight, bias, eps=epsilon), x.shape),
        *updated,
    ]


@handler("InstanceNormalization", "GroupNormalization")
def group_norm(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value,
    epsilon: float = 1e-5,
    num_groups: int = 0,
    stash_type: int = 1,
) -> Value:
    channels, vectors = x.shape[1], {"weight": unless_all(t, weight, 1), "bias": unless_all(t, bias, 0)}
    if num_groups and t.node.opset < 21:  # one value for each group
        vectors = {name: v and repeat(t.graph, v, channels // num_groups, 0) for name, v in vectors.items()}
    return t.graph.call(GROUP_NORM, x=x, groups=num_groups or int(channels), eps=epsilon, **vectors)


@handler("LayerNormalization", "RMSNormalization")
def row_norm(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    graph, axes = t.graph, tuple(range(axis_in(axis, len(x.shape)) - len(x.shape), 0))
    norm = RMS_NORM if t.node.op == "RMSNormalization" else LAYER_NORM
    if all(v.shape == x.shape[axis:] for v in (weight, bias) if v):
        y = graph.call(norm, x=x, weight=weight, bias=bias, axis=axes, eps=epsilon)
    else:
        y = graph.map("mul", graph.call(norm, x=x, axis=axes, eps=epsilon), weight)
        y = graph.map("add", y, bias) if bias else y
    if not (t.is_used(1) or t.is_used(2)):
        return [graph.cast(y, weight.dtype)]
    wide, axes = graph.cast(x, real_type(x.dtype)), tuple(a % len(x.shape) for a in axes)
    mean, var = (reduced(graph, wide, kind, axes, keep=True) for kind in ("mean", "var"))
    stats = mean, graph.map("rsqrt", graph.map("add", var, epsilon))
    return [y, *(graph.cast(each, graph_type(stash_type)) for each in stats)]
