"""The epilogue on its own, and copies into another layout."""

from __future__ import annotations

from ..dtypes import IMAGE_TYPES
from ..kernels.elementwise import IMPLEMENTATIONS
from ..layout import Layout, axis_letters, memory_order
from ..problems import Elementwise
from ..runtime import Call
from ..scalars.activations import IDENTITY, parse_activation
from .arguments import ActivationLike, Array, names_axes
from .declaration import Declaration, Options


def activate(
    x: Array, activation: ActivationLike = None, *, residual: Array | None = None, out: Array | None = None
) -> Array:
    """`activation(x + residual)`, element by element, for `x` of any shape.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.activate(np.array([-2.0, 3.0]), ("leaky_relu", 0.1))
    array([-0.2,  3. ])
    """
    return ACTIVATE(locals())


def reorder(x: Array, source: str | None, target: str | None) -> Array:
    """A C-contiguous copy of `x`, whose axes `source` names, with the axes of `target`.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.reorder(np.zeros((1, 3, 8, 6)), "nchw", "nhwc").shape
    (1, 8, 6, 3)
    """
    return REORDER(locals())


def _state_activation(call: Call, options: Options) -> Elementwise:
    x = call.required("x")
    return Elementwise(
        x=x,
        residual=call.optional("residual", x.shape, "that of x"),
        y=call.result("out", x.shape, memory_order(call.given("x"))),
        activation=parse_activation(options.activation),
    )


def _state_reordering(call: Call, options: Options) -> Elementwise:
    x, source, target = call.required("x"), options.source, options.target
    rank = len(x.shape)
    letters = [set(axis_letters(source, rank, "source")), set(axis_letters(target, rank, "target"))]
    compared = set("ncdhw" if names_axes(source) and names_axes(target) else "nc")
    if (letters[0] ^ letters[1]) & compared:
        raise ValueError(f"source {source!r} and target {target!r} must name the same axes")
    places = zip(Layout.parse(target, rank).present, Layout.parse(source, rank).present, strict=True)
    x = x.pick([axis for _, axis in sorted(places)])
    return Elementwise(x, None, call.result("out", x.shape, dtype=call.dtype), IDENTITY)


ACTIVATE = Declaration(
    activate, _state_activation, IMPLEMENTATIONS, in_place=("x", "residual"), image_types=IMAGE_TYPES
)
REORDER = Declaration(reorder, _state_reordering, IMPLEMENTATIONS, image_types=IMAGE_TYPES)
