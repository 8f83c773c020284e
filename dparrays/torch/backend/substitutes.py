"""Layers that PyTorch would take apart before we see them, replaced by ones that it keeps whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from .. import dynamo, functions
from ..layers import autocast, stacked_lstm
from . import attention, losses
from .devices import is_served
from .operators import aten
from .snapshots import snapshot

_MODES = {"nearest": "nearest", "nearest-exact": "nearest-exact", "bicubic": "cubic"}
_MODES |= dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    numbers = [
        n
        for option in (size, scale_factor)
        for n in (option if isinstance(option, (list, tuple)) else [option])
    ]
    if (
        mode not in _MODES
        or antialias
        or recompute_scale_factor
        or any(isinstance(n, (Tensor, torch.SymFloat)) for n in numbers)
    ):
        return None
    x = autocast(input, torch.float32) if input.is_cuda and "nearest" not in mode else input
    return functions.resize(x, size, scale=scale_factor, mode=_MODES[mode], align_corners=bool(align_corners))


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """PyTorch makes it a batch norm of one sample, which channels last cannot be viewed as."""
    if (
        running_mean is not None
        or running_var is not None
        or not use_input_stats
        or isinstance(eps, torch.SymFloat)
    ):
        return None
    x = input if input.is_contiguous() else snapshot(input)
    weight, bias = map(snapshot, (weight, bias))
    return functions.group_norm(x, int(x.shape[1]), weight, bias, eps=eps)


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """PyTorch would keep its mean rounded, which loses a small spread around a large one."""
    if not torch.is_grad_enabled() or isinstance(eps, torch.SymFloat):
        return None
    axes = tuple(range(-len(normalized_shape), 0))
    x = autocast(input, torch.float32) if input.is_cuda else input
    return functions.layer_norm(x, weight, bias, axis=axes, eps=eps)


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if not torch.is_grad_enabled() or isinstance(eps, torch.SymFloat):
        return None
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return functions.rms_norm(input, weight, axis=tuple(range(-len(normalized_shape), 0)), eps=eps)


def _saved_bias(weight: Tensor | None, bias: Tensor | None) -> Any:
    """Eager saves only the weight, so a bias that trains alone may be stepped between the passes."""
    trains_alone = bias is not None and bias.requires_grad and (weight is None or not weight.requires_grad)
    return snapshot(bias) if trains_alone else bias


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
    activation: Any = None,
) -> Any:
    """Its gradient finds the `activation`'s slope from x, so the result is neither saved nor read again."""
    if not training or not input.numel() or isinstance(eps, torch.SymFloat):
        return None
    bias = _saved_bias(weight, bias)
    y, stats = functions.batch_norm(input, weight, bias, eps=eps, activation=activation, return_stats=True)
    if running_mean is not None and running_var is not None:
        count = input.numel() // input.shape[1]
        # Eager counts no write to them, so a call that has saved them must not see one.
        with torch.no_grad(), _unsafe_preserve_version_counter((running_mean, running_var)):
            for old, new in (running_mean, stats.mean), (running_var, stats.var * count / (count - 1)):
                old.copy_(old.to(new.dtype) * (1 - momentum) + new * momentum)
    return y


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
    activation: Any = None,
) -> Any:
    if not torch.is_grad_enabled() or isinstance(eps, torch.SymFloat) or isinstance(num_groups, torch.SymInt):
        return None
    x = autocast(input, torch.float32) if input.is_cuda else input
    x, bias = x if x.is_contiguous() else snapshot(x), _saved_bias(weight, bias)
    return functions.group_norm(x, num_groups, weight, bias, eps=eps, activation=activation)


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Any:
    """On a CPU it is a concatenation, which keeps channels last. The tracer takes it for contiguous."""
    shifts, dims = ([n] if isinstance(n, (int, torch.SymInt)) else n for n in (shifts, dims))
    if not input.is_cpu or not dims or not input.numel() or not input.ndim:
        return None
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.shape[dim]
        input = torch.cat(input.split_with_sizes([size - shift % size, shift % size], dim)[::-1], dim)
    return input


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """PyTorch would keep int64 indices, and x, where a byte for each result will do."""
    if return_indices or input.ndim != rank + 2:
        return None
    options = {"stride": stride or None, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return functions.max_pool(input, kernel_size, **options)


def _is_usable(x: Tensor) -> bool:
    return is_served(x) and not torch.is_autocast_enabled(x.device.type)


def takes_lstm(x: Tensor, state: Any) -> bool:
    """Not a packed one, nor one with projections."""
    return _is_usable(x) and not isinstance(state, Tensor) and state[0].shape[-1] == state[1].shape[-1]


def lstm(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """`torch.lstm`, which keeps its steps outermost in memory."""
    x = x.transpose(0, 1) if batch_first else x
    y, last = stacked_lstm(x, state, weights, layers, has_bias, dropout if training else 0.0)
    y = y.contiguous()
    return y.transpose(0, 1) if batch_first else y, *last


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    functional.instance_norm: _instance_norm,
    **dict.fromkeys((functional.layer_norm, torch.layer_norm, aten.layer_norm.default), _layer_norm),
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
    functional.batch_norm: _batch_norm,
    aten.batch_norm.default: lambda x, w, b, mean, var, *rest: _batch_norm(x, mean, var, w, b, *rest),
    **dict.fromkeys((functional.group_norm, torch.group_norm, aten.group_norm.default), _group_norm),
    functional.cross_entropy: losses.cross_entropy,
    **dict.fromkeys((torch.roll, Tensor.roll), _roll),
    **{getattr(functional, f"max_pool{rank}d"): functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
    functional.scaled_dot_product_attention: attention.scaled_dot_product,
    aten.scaled_dot_product_attention.default: attention.scaled_dot_product,  # from `torch.export`
    functional.multi_head_attention_forward: attention.multi_head,
    torch._native_multi_head_attention: attention.native_multi_head,
    torch._transformer_encoder_layer_fwd: attention.encoder_layer,
}
_NOT_UNDER_AUTOCAST = (_rms_norm, attention.native_multi_head, attention.encoder_layer)
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), "relu"),
    **{getattr(functional, n): n for n in ("relu", "relu6", "hardtanh", "leaky_relu", "silu", "hardswish")},
}
_WITH_EAGERS_STRIDES = (_roll, attention.multi_head, attention.native_multi_head)


def _laid_out_like(result: Any, eager: Any) -> Any:
    order = sorted(range(eager.ndim), key=lambda axis: -dynamo.example_size(eager.stride(axis)))
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(eager.ndim)])


def _preferring(ours: Callable[..., Any], theirs: Callable[..., Any], eager: Any, activation: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get("input", kwargs.get("query"))
        result, further = None, {"activation": activation} if activation else {}
        with suppress(TypeError, ValueError):  # arguments that only PyTorch takes
            if (_is_usable if ours in _NOT_UNDER_AUTOCAST else is_served)(x):
                result = ours(*args, **kwargs, **further)
        if result is None:
            result = theirs(*args, **kwargs)
            return getattr(functional, activation[0])(result, *activation[1:]) if activation else result
        return result if ours in _WITH_EAGERS_STRIDES else _laid_out_like(result.to(eager.dtype), eager)

    call.__name__ = call.__qualname__ = f"preferring_{theirs.__name__}"
    return call


def _function(node: Node) -> Any:
    target = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    return target if callable(target) else None


def _take_activation(norm: Node) -> tuple[Any, ...] | None:
    """Removes the one that is all that reads a norm's result, and gives its name and parameters."""
    (user, *others), noted = norm.users or [None], norm.meta["example_value"]
    if not user or others or not noted.requires_grad or not (name := _ACTIVATIONS.get(_function(user))):
        return None
    between = norm.next
    while between is not user:
        if between.op == "call_function" and between.meta.get("example_value") is None:
            return None  # such as a switch to `no_grad`
        between = between.next
    numbers = [n for n in user.args[1:] if not isinstance(n, bool)]  # that is `inplace`
    if user.kwargs.keys() - {"inplace"} or not all(isinstance(n, (int, float)) for n in numbers):
        return None
    user.replace_all_uses_with(norm)
    norm.graph.erase_node(user)
    return name, *numbers


def _has_known_sizes(node: Node) -> bool:
    """Our operations' checks could not be decided for a size that depends on the data."""
    noted = tree_leaves([each.meta.get("example_value") for each in (node, *node.all_input_nodes)])
    return not free_unbacked_symbols([x for x in noted if isinstance(x, (Tensor, torch.SymInt))])


def substitute(module: GraphModule) -> None:
    for each in module.modules():  # the body of a checkpoint is a module of its own
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                if (ours := _SUBSTITUTES.get(theirs := _function(node))) and _has_known_sizes(node):
                    activation = _take_activation(node) if ours in (_batch_norm, _group_norm) else None
                    eager = node.meta["example_value"]
                    node.op, node.target = "call_function", _preferring(ours, theirs, eager, activation)
            each.recompile()
