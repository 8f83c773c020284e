"""Scaled dot-product attention."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ..kernels.attention import BACKWARD_IMPLEMENTATIONS, IMPLEMENTATIONS
from ..layout import Shape, Tensor, memory_order
from ..planning.deferral import is_symbolic
from ..problems import Attention, AttentionBackward
from ..runtime import Call
from . import arguments, integers
from .arguments import Array
from .declaration import Declaration, Kept, Options
from .results import Gradients, Wanted

Signed: TypeAlias = float  # so that a custom op lets it be negative
_DIFFERENTIABLE = "q", "k", "v", "mask"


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


def attention_backward(grad: Array, *args: Any, **kwargs: Any) -> Gradients:
    """The gradients of `attention`, given `grad`, that of its result, and its own arguments.

    They are `.q`, `.k`, `.v`, and `.mask` if that is added.

    >>> import numpy as np, dparrays as dpa
    >>> q, v = np.zeros((1, 1, 2, 1)), np.ones((1, 1, 2, 1))
    >>> dpa.attention_backward(v, q, q, v, causal=True).v.ravel()
    array([1.5, 0.5])
    """
    return ATTENTION_BACKWARD.call_with(grad, *args, **kwargs)


def _graph_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    window: int | None = None,
    lengths: Array | None = None,
    scale: Signed | None = None,
    precision: str | None = None,
    empty: float = 0.0,
    hidden: float = -math.inf,
    skips: bool = True,
    dropout: float = 0.0,
    seed: Array | None = None,
    return_stats: bool = False,
    out: Array | None = None,
) -> Array:
    """For passes. See `Attention` for the further options. The mask may repeat along the batch."""


def _graph_backward(
    grad: Array, *args: Any, y: Array, stats: Array, wrt: Any = None, stacked: Any = None, **kwargs: Any
) -> None:
    """With the forward pass's results. If `stacked` is an order of axes, dq, dk and dv are one result."""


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


def _with_four_axes(x: Tensor) -> Tensor:
    return x.pick([*[None] * (4 - len(x.shape)), *range(len(x.shape))])


def _mask(call: Call, scores: Shape, repeats: bool) -> Tensor:
    given = call.required("mask")
    mask = _with_four_axes(given)
    fits = [n == full or n == 1 for n, full in zip(mask.shape, scores, strict=False)]
    fits[0] = fits[0] or (repeats and scores[0] % mask.shape[0] == 0)
    if len(mask.shape) > 4 or not all(fits):
        raise ValueError(
            f"mask must broadcast to {scores} (batch, heads, queries, keys), not be {given.shape}"
        )
    return mask


def _scale(scale: Any) -> Any:
    if scale is None or is_symbolic(scale):  # a symbolic one is checked when the traced call runs
        return scale
    if not math.isfinite(number := arguments.real("scale", scale, signed=True)):
        raise ValueError(f"scale must be finite, not {scale}")
    return number


def _order(x: Tensor) -> Shape:
    return *memory_order(x.pick(range(3))), 3


def _state(in_graph: bool, call: Call, options: Options, y: str | None = None) -> Attention:
    """`y` names the operand that stands for the result."""
    (q, k, v), window = _operands(call), options.window
    batch, keys = q.shape[0], k.shape[2]
    shape = *q.shape[:3], v.shape[3]
    problem = Attention(
        q=q,
        k=k,
        v=v,
        y=call.shaped(y, shape, "the result's") if y else call.result("out", shape, _order(call.given("q"))),
        mask=_mask(call, (*q.shape[:3], keys), in_graph) if "mask" in call.specs else None,
        lengths=integers.lengths(call, batch, keys, "keys of k") if "lengths" in call.specs else None,
        causal=arguments.flag("causal", options.causal),
        window=window if window is None or is_symbolic(window) else arguments.integer("window", window, 1),
        given_scale=_scale(options.scale),
        precision=arguments.precision(
            "float32" if in_graph and options.precision is None else options.precision
        ),
    )
    if not in_graph:
        return problem
    skips, stats = options.skips and options.hidden == -math.inf, (*shape[:3], 2)
    kept = call.result("stats", stats, dtype=call.plan.real) if not y and options.return_stats else None
    return replace(
        problem,
        empty=float(options.empty),
        hidden=float(options.hidden),
        skips=skips,
        stats=call.shaped("stats", stats, "a top and a total for each query") if y else kept,
        seed=call.integers("seed") if "seed" in call.specs else None,
        dropout=options.dropout,
    )


def _state_backward(in_graph: bool, call: Call, options: Options) -> AttentionBackward:
    forward = _state(in_graph, call, options, "y" if in_graph else "grad")
    grad = call.shaped("grad", forward.y.shape, "the result's")
    if in_graph and options.stacked:
        whole = call.result("stacked", (3, *forward.q.shape), options.stacked)
        q, k, v = (whole.cut(0, i, i + 1).pick(range(1, 5)) for i in range(3))
        return AttentionBackward(forward, grad, q, k, v, None)
    wanted = Wanted(call, options.wrt if in_graph else None, _DIFFERENTIABLE)
    dq, dk, dv = (wanted.gradient(name, _order(call.given(name))) for name in "qkv")
    mask = wanted.gradient("mask") if forward.mask and forward.mask.dtype != "bool" else None
    return AttentionBackward(forward, grad, dq, dk, dv, mask and _with_four_axes(mask))


_graph_attention.__name__, _graph_backward.__name__ = attention.__name__, attention_backward.__name__
ATTENTION = Declaration(attention, partial(_state, False), IMPLEMENTATIONS)
ATTENTION_BACKWARD = ATTENTION.declare_backward(
    attention_backward, partial(_state_backward, False), BACKWARD_IMPLEMENTATIONS, of=_DIFFERENTIABLE
)
GRAPH_ATTENTION = Declaration(
    _graph_attention, partial(_state, True), IMPLEMENTATIONS, kept=Kept("return_stats", ("stats",))
)
GRAPH_ATTENTION_BACKWARD = GRAPH_ATTENTION.declare_backward(
    _graph_backward,
    partial(_state_backward, True),
    BACKWARD_IMPLEMENTATIONS,
    of=_DIFFERENTIABLE,
    reads={"out": "y", "stats": "stats"},
)
