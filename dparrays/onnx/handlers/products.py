"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

from ...dtypes import FLOAT_TYPES
from ...graph import products
from ...graph.attention import attend
from ...graph.moving import pad_along
from ...graph.nodes import Value
from ..table import Unsupported, handler
from ..translation import Translation
from .moving import concat, reshape


@handler("MatMul")
def matmul(t: Translation, a: Value, b: Value) -> Value:
    return products.matmul(t.graph, a, b, t.precision)


@handler("Einsum")
def einsum(t: Translation, *operands: Value, equation: str) -> Value:
    return products.einsum(t.graph, equation, *operands, precision=t.precision)


@handler("Gemm")
def gemm(
    t: Translation,
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    graph = t.graph
    if a.dtype not in FLOAT_TYPES and (alpha % 1 or beta % 1):
        raise Unsupported("it scales integers by a fraction")
    if transA and len(a.shape) > 1:
        a = graph.permute(a, [*range(len(a.shape) - 2), -1, -2])
    if len(b.shape) != 2:
        raise ValueError("B must have 2 axes")
    y = matmul(t, a, graph.permute(b, [1, 0]) if transB else b)
    y = y if alpha == 1 else graph.map("mul", y, alpha)
    return graph.map("add", y, c if beta == 1 else graph.map("mul", c, beta)) if c and beta else y


@handler("Attention")
def attention(
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0,
    **_of_the_scores: Any,
) -> list[Value]:
    graph, is_packed = t.graph, len(q.shape) == 3
    if is_packed:
        pairs = (q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)
        q, k, v = (graph.permute(reshape(t, x, [0, 0, heads, -1]), [0, 2, 1, 3]) for x, heads in pairs)
    # Our last query stands at the last key. Without lengths, ONNX's first stands at the first new key.
    is_placed, spare = is_causal or left_window_size >= 0, 0 if lengths else k.shape[2] - q.shape[2]
    if softcap or t.is_used(3) or (not is_causal and left_window_size != right_window_size):
        raise Unsupported("it caps or returns its scores, or has a lopsided window")
    if is_placed and (spare < 0 or (spare and not is_causal)):
        raise Unsupported("its queries do not end at its keys")
    if past_k and past_v:
        k, v = concat(t, past_k, k, axis=2), concat(t, past_v, v, axis=2)
    keys = k.shape[2] - spare if is_placed else k.shape[2]
    if mask:
        mask = mask if mask.dtype == "bool" else graph.cast(mask, q.dtype)
        mask = pad_along(
            graph, mask, -1, 0, max(keys - mask.shape[-1], 0), mask.dtype != "bool" and -math.inf
        )
        mask = graph.cut(mask, -1, slice(keys))
    options = {
        "causal": is_causal,
        "window": left_window_size + 1 or None,
        "lengths": lengths,
        "scale": scale,
    }
    seen_k, seen_v = (graph.cut(graph.cast(x, q.dtype), 2, slice(keys)) for x in (k, v))
    y = attend(graph, q, seen_k, seen_v, mask, precision=t.precision, **options)
    return [reshape(t, graph.permute(y, [0, 2, 1, 3]), [0, 0, -1]) if is_packed else y, k, v]
