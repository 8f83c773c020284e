"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..kernels.attention import IMPLEMENTATIONS
from ..layout import Shape, Tensor, memory_order
from ..problems import Attention
from ..runtime import Call
from . import arguments, integers
from .arguments import Array
from .declaration import Declaration, Options


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    window: int | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
    precision: str = "float32",
    out: Array | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for each head, without ever storing the scores.

    `q` is `(batch, heads, queries, size)`. `k` and `v` are `(batch, shared heads, keys, size)`, and each
    shared head serves a run of adjacent heads. `mask` is boolean (true is seen) or is added.

    Each sample has `lengths` keys, and its last query stands at the last of them. `causal` hides later keys,
    and `window` those that are so many places away or more. A query that sees no key gives zeros.

    >>> import numpy as np, dparrays as dpa
    >>> q, v = np.zeros((1, 1, 4, 1)), np.array([2.0, 4.0, 8.0, 16.0]).reshape(1, 1, 4, 1)
    >>> dpa.attention(q, q, v, causal=True, window=2).ravel()
    array([ 2.,  3.,  6., 12.])
    """
    return ATTENTION(locals())


def _graph_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    window: int | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
    precision: str = "float32",
    empty: float = 0.0,
    hidden: float = -math.inf,
    skips: bool = True,
    out: Array | None = None,
) -> Array:
    """For passes. See `Attention` for the further options. The mask may repeat along the batch."""


def _operands(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = map(call.required, "qkv")
    for name, x in zip("qkv", (q, k, v), strict=True):
        if len(x.shape) != 4:
            raise ValueError(f"{name} must have 4 axes (batch, heads, length, size), not shape {x.shape}")
    batch, heads, _, size = q.shape
    if (k.shape[0], k.shape[3]) != (batch, size):
        raise ValueError(
            f"k must be ({batch}, shared heads, keys, {size}) for q of shape {q.shape}, not {k.shape}"
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have the batch, heads and keys of k, {k.shape[:3]}, not shape {v.shape}")
    if heads != k.shape[1] and (k.shape[1] == 0 or heads % k.shape[1] != 0):
        raise ValueError(f"the {k.shape[1]} heads of k and v must divide the {heads} heads of q")
    return q, k, v


def _mask(call: Call, scores: Shape, repeats: bool) -> Tensor:
    """With four axes."""
    given = call.required("mask")
    mask = given.pick([*[None] * (4 - len(given.shape)), *range(len(given.shape))])
    fits = [n == full or n == 1 for n, full in zip(mask.shape, scores, strict=False)]
    fits[0] = fits[0] or (repeats and scores[0] % mask.shape[0] == 0)
    if len(mask.shape) > 4 or not all(fits):
        raise ValueError(
            f"mask must broadcast to {scores} (batch, heads, queries, keys), not be {given.shape}"
        )
    return mask


def _is_symbolic(number: Any) -> bool:
    """Such a one is checked when the traced call runs."""
    return getattr(number, "is_symbolic", False)


def _scale(scale: Any) -> Any:
    if scale is None or _is_symbolic(scale):
        return scale
    if not math.isfinite(number := arguments.real("scale", scale, signed=True)):
        raise ValueError(f"scale must be finite, not {scale}")
    return number


def _state(in_graph: bool, call: Call, options: Options) -> Attention:
    (q, k, v), window = _operands(call), options.window
    batch, keys = q.shape[0], k.shape[2]
    order = (*memory_order(call.given("q").pick(range(3))), 3)
    problem = Attention(
        q=q,
        k=k,
        v=v,
        y=call.result("out", (*q.shape[:3], v.shape[3]), order),
        mask=_mask(call, (*q.shape[:3], keys), in_graph) if "mask" in call.specs else None,
        lengths=integers.lengths(call, batch, keys, "keys of k") if "lengths" in call.specs else None,
        causal=arguments.flag("causal", options.causal),
        window=window if window is None or _is_symbolic(window) else arguments.integer("window", window, 1),
        given_scale=_scale(options.scale),
        precision=arguments.precision(options.precision),
    )
    if not in_graph:
        return problem
    skips = options.skips and options.hidden == -math.inf
    return replace(problem, empty=float(options.empty), hidden=float(options.hidden), skips=skips)


_graph_attention.__name__ = attention.__name__
ATTENTION = Declaration(attention, partial(_state, False), IMPLEMENTATIONS)
GRAPH_ATTENTION = Declaration(_graph_attention, partial(_state, True), IMPLEMENTATIONS)
