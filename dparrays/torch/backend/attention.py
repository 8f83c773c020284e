"""PyTorch's attention, taken before PyTorch picks one of its kernels for it.

That choice depends on the device, the version and the strides, and some of the kernels come wrapped in
paddings, repeated heads and wider copies. The graph instead gets the op of `dparrays.torch.attention`.
"""

from __future__ import annotations

import math
import types
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from ... import backends
from ...dtypes import type_name
from ...graph.attention import lacks_tensor_cores
from ...ops.declaration import Declaration, Named
from ..attention import OP
from ..custom import CUSTOM_OPS, CustomOp
from ..dynamo import example_size
from ..layers import autocast
from .devices import is_served
from .dropout import new_seed
from .operators import aten, bytes_of, is_pure, is_view
from .snapshots import snapshot
from .translation import Translation, rule

_FORWARD, _BACKWARD = torch.ops.dparrays.attention.default, torch.ops.dparrays.attention_backward.default
_LONGEST_MASK = 200  # of the steps that a backward pass repeats for one


@rule(_FORWARD, _BACKWARD)
def _attention(t: Translation, *arguments: Any) -> Any:
    def evaluate(declaration: Declaration[..., Any], operands: Named, options: Named) -> Named:
        options = options | {"return_stats": t.node.target is _FORWARD and t.is_used(1)}
        options["precision"] = options["precision"] or t.precisions["linear"]
        return {"stats": None} | t.graph.results(declaration, operands | options)

    return CUSTOM_OPS[t.node.target](evaluate, *arguments)


def steps_of_masks(graph: Graph) -> set[Node]:
    """Those of a joint graph that the backward pass should repeat, so that passes see through its masks too.

    They are all that follows from positions alone, and the steps that spread smaller tensors over the scores.
    """
    positional, steps = set[Node](), set[Node]()
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), Tensor)]
        is_step = node.op == "call_function" and node.target is not getitem and is_pure(node)
        if (is_step or node.op == "get_attr") and bytes_of(node) and positional.issuperset(sources):
            positional.add(node)

    def is_spread(node: Node, mask: Node) -> bool:
        is_step = is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_step = is_step or getattr(node.target, "overloadpacket", None) in (aten._to_copy, aten.index)
        sizes = zip(*(x.meta["val"].shape[:-3:-1] for x in (node, mask)), strict=False)
        is_square = node.meta["val"].ndim > 1 and all(statically_known_true(a == b) for a, b in sizes)
        return is_step and is_square and is_pure(node) and node.target is not getitem

    place = [argument.name for argument in _BACKWARD._schema.arguments].index("mask")
    for mask in {node.args[place] for node in graph.find_nodes(op="call_function", target=_BACKWARD)}:
        chain, saved, pending = set[Node](), set[Node](), [mask] if isinstance(mask, Node) else []
        while pending:
            if (node := pending.pop()) not in chain and isinstance(node.meta.get("val"), Tensor):
                repeats = node in positional or is_spread(node, mask)
                (chain if repeats else saved).add(node)
                pending += node.all_input_nodes if repeats else ()
        if chain and len(chain) <= _LONGEST_MASK and sum(map(bytes_of, saved)) <= bytes_of(mask):
            steps |= chain
    return steps


def _is_ours(q: Tensor) -> bool:
    """Narrow types stay with PyTorch if only its kernels use the hardware for them."""
    if not is_served(q) or q.is_cpu:
        return is_served(q) and q.dtype != torch.bfloat16
    device = backends.find_place(str(q.device), tensor=True).info
    return not lacks_tensor_cores(device, type_name(q.dtype), example_size(q.shape[-1]))


def _with_four_axes(x: Tensor, batch: Sequence[int], heads: int | None = None) -> Tensor:
    """Its axes before the last three are broadcast to the `batch`, and merged. Each head may be repeated."""
    x = x[(None,) * (len(batch) + 3 - x.ndim)]
    if heads is not None and x.shape[-3] not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    last = x.shape[-3] if heads is None else heads, *x.shape[-2:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _eager_fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """If not, what it saves of q, k, the mask and the result are copies."""
    is_plain = all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[0] == q.shape[0] for x in (q, k, v))
    if not q.is_cpu:
        return is_plain and q.dtype != torch.float64
    learns_mask = mask is not None and mask.requires_grad
    return is_plain and q.shape[-1] == v.shape[-1] and not dropout and not learns_mask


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
    if not all(is_served(x) and x.numel() for x in (query, key, value)) or not 0 <= dropout_p <= 1:
        return None
    q, k, v = map(autocast, (query, key, value))
    mask = autocast(attn_mask) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if not _is_ours(q):
        return None
    if not (is_fused := _eager_fuses(q, k, v, mask, dropout_p)):
        q, k = map(snapshot, (q, k))
    mask = snapshot(mask) if mask is not None and (mask.dtype == torch.bool or not is_fused) else mask
    causal = bool(is_causal) and statically_known_true(q.shape[-2] == k.shape[-2])
    if is_causal and not causal:  # PyTorch aligns the first query with the first key. A pass finds that band.
        rows, columns = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        seen = columns <= rows[:, None]
        mask = seen if mask is None else mask.where(seen, False if mask.dtype == torch.bool else -math.inf)
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))  # type: ignore[no-untyped-call]
    counts, rank = [(1, *x.shape)[-3] for x in (q, k, v)], max(q.ndim, k.ndim, v.ndim)
    heads = max(counts)
    shared = heads if max(counts[1:]) % min(counts[1:]) else max(counts[1:])  # k and v may differ in theirs
    q, k, v = map(_with_four_axes, (q, k, v), [batch] * 3, (heads, shared, shared))
    if mask is not None and (mask.ndim > 4 or (mask.ndim == 4 and len(batch) > 1)):
        mask = _with_four_axes(mask, batch)
    operands = {
        "q": q,
        "k": k,
        "v": v,
        "mask": mask,
        "lengths": None,
        "seed": new_seed(q) if dropout_p else None,
    }
    options = {
        "causal": causal,
        "scale": None if scale is None else float(scale),
        "dropout": float(dropout_p),
    }
    y = CustomOp.__call__(OP, operands, options)["out"]
    return (y if is_fused else snapshot(y)).reshape((*batch, *y.shape[1:])[-rank:])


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
    if query is not key or key is not value or not query.numel() or not _is_ours(query):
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
    if not x.numel() or not _is_ours(x):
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
