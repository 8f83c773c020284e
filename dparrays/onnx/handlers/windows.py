"""Operators that slide a window: convolutions, pooling, and the short-time Fourier transform."""

from __future__ import annotations

import math
from typing import Any

from ...graph import moving
from ...graph.builder import Graph
from ...graph.indexing import scatter
from ...graph.nodes import Value, real_type
from ...graph.products import matmul
from ...graph.reductions import reduced
from ...layout import dense_strides
from ...ops import extents
from ...ops.convolution import CONV, CONV_TRANSPOSE
from ...ops.max_pool import MAX_POOL
from ...ops.pooling import AVG_POOL
from ..table import Unsupported, handler
from ..translation import Translation
from .common import Sizes, listed, scalar

_LONGEST_FRAME = 4096  # beyond it, an FFT on the host is quicker than a product


def geometry(
    x: Value,
    auto_pad: str = "NOTSET",
    pads: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
) -> dict[str, Any]:
    """The attributes that all windows share, as our operations name them."""
    if (rank := len(x.shape) - 2) > 3:
        raise Unsupported("it has more than three spatial axes")
    pairs = [*zip(pads[:rank], pads[rank:], strict=True)] if pads and auto_pad != "VALID" else 0
    padding = auto_pad.lower() if auto_pad.startswith("SAME") else pairs
    return {"padding": padding, "stride": strides or 1, "dilation": dilations or 1, "window": kernel_shape}


@handler("Conv")
def conv(
    t: Translation, x: Value, weight: Value, bias: Value | None = None, group: int = 1, **window: Any
) -> Value:
    if len(weight.shape) != len(x.shape):
        raise ValueError(f"the weight must have {len(x.shape)} axes, as x has")
    return t.graph.call(
        CONV, x=x, weight=weight, bias=bias, groups=group, precision=t.precision, **geometry(x, **window)
    )


@handler("ConvTranspose")
def conv_transpose(
    t: Translation,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    group: int = 1,
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    **window: Any,
) -> Value:
    options = geometry(x, **window) | {"groups": group, "output_padding": output_padding or 0}
    if output_shape:
        options["output_size"] = output_shape[2 - len(x.shape) :]
        options["padding"] = "same_upper" if options["padding"] == "same_upper" else "same_lower"
    return t.graph.call(CONV_TRANSPOSE, x=x, weight=weight, bias=bias, precision=t.precision, **options)


def _axes(x: Value, options: dict[str, Any], ceil_mode: int) -> list[extents.Axis]:
    windows = extents.pooling_windows(
        len(x.shape) - 2, options["window"], options["stride"], options["dilation"]
    )
    return extents.gathering_axes(
        x.shape[2:], [w.adjoint() for w in windows], options["padding"], bool(ceil_mode)
    )


def _window_sums(t: Translation, x: Value, axes: list[extents.Axis], fill: float = 0) -> Value:
    """Along the last axes. Padding holds `fill`, and what hangs over beyond it holds zeros."""
    first = len(x.shape) - len(axes)
    x = t.graph.pad(x, [(0, 0)] * first + [(axis.before, axis.after) for axis in axes], fill=fill)
    for at, (window, _, _, count) in enumerate(axes, first):
        over = max((count - 1) * window.down_stride + window.reach - x.shape[at], 0)
        x = moving.pad_along(t.graph, x, at, 0, over)
        cells = moving.windows(t.graph, x, at, count, window.size, window.down_stride, window.dilation)
        x = reduced(t.graph, cells, "sum", (at + 1,), keep=False)
    return x


@handler("AveragePool")
def average_pool(
    t: Translation, x: Value, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    graph, options = t.graph, geometry(x, **window)
    axes = _axes(x, options, ceil_mode)
    if all(a.window.dilation == 1 and max(a.before, a.after) < a.window.size for a in axes):
        return graph.call(AVG_POOL, x=x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **options)
    if ceil_mode and count_include_pad:
        raise Unsupported("the standard and ONNX Runtime count a window that hangs over differently")
    real = real_type(x.dtype)
    counts = _window_sums(t, graph.full(x.shape[2:], 1, real), axes, count_include_pad)
    return graph.map("truediv", _window_sums(t, graph.cast(x, real), axes), counts, dtype=x.dtype)


@handler("LpPool")
def lp_pool(t: Translation, x: Value, ceil_mode: int = 0, p: int = 2, **window: Any) -> Value:
    powers = t.graph.map("pow", t.graph.map("abs", x, dtype=real_type(x.dtype)), p)
    return t.graph.map(
        "pow", _window_sums(t, powers, _axes(x, geometry(x, **window), ceil_mode)), 1 / p, dtype=x.dtype
    )


@handler("LRN")
def local_norm(
    t: Translation, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    graph = t.graph
    squares = moving.pad_along(
        graph, graph.map("square", x, dtype=real_type(x.dtype)), 1, (size - 1) // 2, size // 2
    )
    total = reduced(graph, moving.windows(graph, squares, 1, x.shape[1], size, 1), "sum", (2,), keep=False)
    return graph.map("mul", x, graph.map("pow", graph.map("linear", total, alpha / size, bias), -beta))


@handler("MaxPool")
def max_pool(
    t: Translation, x: Value, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Value]:
    graph, options = t.graph, {"x": x, "ceil_mode": ceil_mode, "return_indices": t.is_used(1)}
    found, space = graph.results(MAX_POOL, options | geometry(x, **window)), x.shape[2:]
    if not (cells := found.get("indices")):
        return [found["out"]]
    # ONNX numbers the cells of all channels together.
    lines = graph.reshape(graph.positions(x.shape[0] * x.shape[1]), (*x.shape[:2], *[1] * len(space)))
    indices = graph.map("mul", lines, math.prod(space))
    for axis, step in enumerate(dense_strides(space)) if storage_order else ():
        place = graph.map("mod", graph.map("floordiv", cells, step), space[axis])
        indices = graph.map("add", indices, graph.map("mul", place, math.prod(space[:axis])))
    return [found["out"], indices if storage_order else graph.map("add", indices, cells)]


@handler("MaxUnpool", host=["shape"])
def max_unpool(t: Translation, x: Value, indices: Value, shape: Sizes | None = None, **window: Any) -> Value:
    options = geometry(x, **window)
    windows = extents.pooling_windows(len(x.shape) - 2, options["window"], options["stride"])
    axes = extents.spreading_axes(x.shape[2:], windows, options["padding"], 0, shape and shape[2:])
    shape = *x.shape[:2], *(axis.outputs for axis in axes)
    zeros = t.graph.full([math.prod(shape)], 0, x.dtype)
    return t.graph.reshape(scatter(t.graph, zeros, [indices], x, wraps=False), shape)


def _waves(graph: Graph, size: int, parts: int, bins: int) -> Value:
    """A Fourier transform's matrix, with the axes (time, its real and imaginary part, bin, its two parts)."""
    step, counts = graph.map, (size, parts, bins, 2)
    times, sources, frequencies, targets = (
        graph.along(graph.positions(n), a, 4) for a, n in enumerate(counts)
    )
    # Angles are whole numbers, of which `size` make a quarter turn. So a wave's zeros are exact.
    turns = step("mul", step("sub", targets, sources), size)
    angles = step("mod", step("add", step("mul", step("mul", times, 4), frequencies), turns), 4 * size)
    of_a_sine = step("sub", step("abs", step("sub", angles, 2 * size)), size)
    return step("sin", step("mul", of_a_sine, math.pi / 2 / size, dtype=graph.widest_float))


@handler("STFT", host=["hop", "length"])
def stft(
    t: Translation, x: Value, hop: Any, window: Value | None = None, length: Any = None, onesided: int = 1
) -> Value:
    graph, hop, (batch, samples, parts) = t.graph, scalar(hop), (*x.shape, 1)[:3]
    size = int(scalar(listed(length) or (window.size if window else samples)))
    if not 0 < size <= samples or hop < 1 or parts > 2:
        raise ValueError(f"frames of {size} with a step of {hop} do not fit a signal of {samples} by {parts}")
    if size > _LONGEST_FRAME:
        raise Unsupported(f"its frames are longer than {_LONGEST_FRAME}")
    bins, frames = size // 2 + 1 if onesided else size, (samples - size) // hop + 1
    waves = _waves(graph, size, parts, bins)
    waves = graph.cast(graph.map("mul", waves, graph.along(window, 0, 4)) if window else waves, x.dtype)
    cells = moving.windows(
        graph, graph.reshape(x, [batch, samples * parts]), 1, frames, size * parts, hop * parts
    )
    y = matmul(graph, cells, graph.reshape(waves, [size * parts, 2 * bins]))
    return graph.reshape(y, [batch, frames, bins, 2])
