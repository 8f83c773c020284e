"""Attention on arrays of any rank, as ONNX and passes meet it."""

from __future__ import annotations

import math
from typing import Any

from ..dtypes import HALF_TYPES
from ..ops.attention import GRAPH_ATTENTION
from ..planning.plan import DeviceInfo
from .builder import Graph
from .nodes import Value
from .views import broadcast_shapes

# The largest heads that are worth taking on Hopper. Its float32 kernel ends at 128, but Stable Diffusion has
# 160, on rows so short that leaving the program would cost more than the portable kernel does.
_HOPPER_SIZES = {"float16": 256, "bfloat16": 256, "float32": 160}


def lacks_tensor_cores(device: DeviceInfo, dtype: str, size: int) -> bool:
    """Whether attention would do without those that a plain product of this type has."""
    if device.hopper:
        return size > _HOPPER_SIZES.get(dtype, size)
    return bool(device.tensor_cores) and dtype in HALF_TYPES


def _with_four_axes(graph: Graph, x: Value, batch: tuple[int, ...], heads: int | None = None) -> Value:
    """Its axes before the last three are broadcast to the `batch`, and merged. Each head may be repeated."""
    own, *matrix = (1, 1, 1, *x.shape)[-3:]
    last = spread = (own if heads is None else heads, *matrix)
    if own not in (1, last[0]):
        x, spread = graph.reshape(x, (*x.shape[:-2], 1, *matrix)), (own, last[0] // own, *matrix)
    return graph.reshape(graph.expand(x, (*batch, *spread)), (math.prod(batch), *last))


def attend(graph: Graph, q: Value, k: Value, v: Value, mask: Value | None = None, **options: Any) -> Value:
    """As `dparrays.attention`, with any number of axes before the heads. Those and the heads broadcast."""
    given = [q, k, v, *([mask] if mask else [])]
    batch, counts = broadcast_shapes([x.shape[:-3] for x in given]), [(1, *x.shape)[-3] for x in (q, k, v)]
    heads = max(*counts, (1, 1, 1, *mask.shape)[-3] if mask else 1)
    if any(heads % count for count in counts):
        raise ValueError(f"the heads of q, k and v, {counts}, must each divide {heads}")
    shared = heads if max(counts[1:]) % min(counts[1:]) else max(counts[1:])  # k and v may differ in theirs
    y = graph.call(
        GRAPH_ATTENTION,
        q=_with_four_axes(graph, q, batch, heads),
        k=_with_four_axes(graph, k, batch, shared),
        v=_with_four_axes(graph, v, batch, shared),
        mask=mask and _with_four_axes(graph, mask, batch),
        **options,
    )
    return graph.reshape(y, (*batch, *y.shape[1:])[-max(len(x.shape) for x in given) :])
