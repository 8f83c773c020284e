"""Batch normalization, and its gradient: group normalization, with a channel of all samples as a group."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..kernels.norm import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from .arguments import ActivationLike, Array
from .declaration import Declaration
from .group_norm import KEPT_STATS, collect_norm, state_norm
from .results import OF_A_LAYER, Gradients
from .statistics import STATS, STATS_OR_PAIR, GroupStats


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    stats: GroupStats | tuple[Array, Array] | None = None,
    return_stats: bool = False,
    residual: Array | None = None,
    activation: ActivationLike = None,
    layout: str | None = None,
    out: Array | None = None,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias + residual)`, channel by channel.

    Mean and variance are the batch's own, unless `stats` gives them as a `(mean, var)` pair or a
    `GroupStats`. With `return_stats` the result is `(y, stats)`, whose variance is the biased one.

    >>> import numpy as np, dparrays as dpa
    >>> y, stats = dpa.batch_norm(np.array([[1.0], [3.0]]), return_stats=True)
    >>> y.round(3).ravel(), stats
    (array([-1.,  1.]), GroupStats(mean=array([2.]), var=array([1.]), count=array([2])))
    """
    return BATCH_NORM(locals())


def batch_norm_backward(grad: Array, *args: Any, saved: GroupStats | None = None, **kwargs: Any) -> Gradients:
    """The gradients of `batch_norm`, given `grad`, that of its result, and its own arguments.

    `stats` are constants, as in the forward pass. `saved` takes what `return_stats` gave, and
    only spares working it out again.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.batch_norm_backward(np.ones((1, 2)), np.zeros((1, 2)), stats=([0, 0], [1, 4]), eps=0).x
    array([[1. , 0.5]])
    """
    return BATCH_NORM_BACKWARD.call_with(grad, *args, saved=saved, **kwargs)


BATCH_NORM = Declaration(
    batch_norm,
    partial(state_norm, False),
    IMPLEMENTATIONS,
    bundles={"stats": STATS_OR_PAIR},
    collect=collect_norm,
    kept=KEPT_STATS,
    in_place=("x", "residual"),
)
BATCH_NORM_BACKWARD = BATCH_NORM.declare_backward(
    batch_norm_backward,
    partial(state_norm, True),
    BACKWARD_IMPLEMENTATIONS,
    of=OF_A_LAYER,
    reads={"moments": "kept"},
    bundles={"saved": STATS},
)
