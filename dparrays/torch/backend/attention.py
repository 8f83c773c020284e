"""PyTorch's attention, taken before PyTorch picks one of its kernels for it.

That choice depends on the device, the version and the strides, and some of the kernels come wrapped in
paddings, repeated heads and wider copies. The graph instead gets one op of ours with the same meaning.
"""

from __future__ import annotations

import math
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import backends
from ...dtypes import type_name
from ...graph.attention import attend, lacks_tensor_cores
from ...graph.nodes import Value
from ..dynamo import example_size
from ..layers import autocast
from .devices import is_served
from .sizes import Unsupported
from .translation import Translation, rule

_NAME = "dparrays::scaled_dot_product_attention"
torch.library.define(
    _NAME, "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale, bool shares) -> Tensor"
)
_OP = torch.ops.dparrays.scaled_dot_product_attention.default


@torch.library.impl(_NAME, "default")
def _in_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any, shares: bool) -> Tensor:
    y = functional.scaled_dot_product_attention(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=shares)
    return y.contiguous()


@torch.library.register_fake(_NAME)  # type: ignore[untyped-decorator]
def _blank(q: Tensor, k: Tensor, v: Tensor, _mask: Any, _causal: bool, _scale: Any, shares: bool) -> Tensor:
    own = 3 if shares else 2
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in (q, k, v)))  # type: ignore[no-untyped-call]
    return q.new_empty(*batch, *q.shape[-own:-1], v.shape[-1])


@rule(_OP)
def _attention(
    t: Translation, q: Value, k: Value, v: Value, mask: Any, causal: bool, scale: Any, _: bool
) -> Value:
    graph = t.graph
    if not (q.size and k.size and v.size):
        raise Unsupported("it has no elements")
    if causal:  # PyTorch aligns the first query with the first key. A pass finds the band in this.
        rows, columns = graph.along(graph.positions(q.shape[-2]), 0, 2), graph.positions(k.shape[-2])
        seen = graph.map("le", columns, rows, dtype="bool")
        hidden = False if mask and mask.dtype == "bool" else -math.inf
        mask = graph.map("select", seen, mask, hidden, dtype=mask.dtype) if mask else seen
    return attend(graph, q, k, v, mask, scale=scale, precision=t.precisions["linear"])


def _is_ours(q: Tensor, *others: Tensor | None) -> bool:
    """Gradients stay with PyTorch, and so do narrow types if only its kernels use the hardware for them."""
    if not is_served(q) or (
        torch.is_grad_enabled() and any(x.requires_grad for x in (q, *others) if x is not None)
    ):
        return False
    if q.is_cpu:
        return q.dtype != torch.bfloat16
    device = backends.find_place(str(q.device), tensor=True).info
    return not lacks_tensor_cores(device, type_name(q.dtype), example_size(q.shape[-1]))


def scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p or not all(map(is_served, (query, key, value))):
        return None
    q, k, v = map(autocast, (query, key, value))
    mask = autocast(attn_mask) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return _OP(q, k, v, mask, bool(is_causal), scale, enable_gqa) if _is_ours(q, k, v, mask) else None


def _ours_or_theirs(*args: Any, **kwargs: Any) -> Any:
    y = scaled_dot_product(*args, **kwargs)
    return functional.scaled_dot_product_attention(*args, **kwargs) if y is None else y


def _calling_ours(function: Any) -> Any:
    """A copy of one of PyTorch's Python functions, into which the tracer does not look."""
    names = function.__globals__ | {"scaled_dot_product_attention": _ours_or_theirs}
    copy = names[function.__name__] = types.FunctionType(
        function.__code__, names, None, function.__defaults__
    )
    return copy


multi_head = _calling_ours(functional.multi_head_attention_forward)


def native_multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fast path of `nn.MultiheadAttention`, spelled out. It hides a key wherever the mask is not zero."""
    if query is not key or key is not value or not query.numel() or not _is_ours(query, weight, out_weight):
        return None
    q, k, v = torch.unflatten(functional.linear(query, weight, bias), -1, (3, heads, -1)).permute(
        2, 0, 3, 1, 4
    )
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    y = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (shares.mean(1) if average_attn_weights else shares) if need_weights else None


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections: Any = rest[:4]
    (uses_gelu, norm_first, eps), norms = rest[4:7], (rest[7:9], rest[9:11])
    widening, narrowing, (mask, mask_type) = rest[11:13], rest[13:15], (*rest[15:], None, None)[:2]
    if not x.numel() or not _is_ours(x, *projections):
        return None

    def attention(y: Tensor) -> Any:
        arguments: Any = y, y, y, width, heads, *projections, mask, False, False, mask_type
        return native_multi_head(*arguments)[0]

    def feed_forward(y: Tensor) -> Any:
        activation: Any = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *widening)), *narrowing)

    for block, (weight, bias) in zip((attention, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
