"""Layers that PyTorch would take apart before we see them, replaced by ones that it keeps whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from .. import dynamo, functions
from .devices import is_served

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
    return functions.resize(
        input, size, scale=scale_factor, mode=_MODES[mode], align_corners=bool(align_corners)
    )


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
    if running_mean is not None or running_var is not None or not use_input_stats:
        return None
    return functional.group_norm(input, input.shape[1], weight, bias, eps)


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
    """PyTorch's gradient needs indices, which take longer to write and read than to find again."""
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
    count, each, states = 1 + bidirectional, 4 if has_bias else 2, []
    for layer in range(layers):
        rows = slice(layer * count, (layer + 1) * count)
        own = [weights[i * each : (i + 1) * each] for i in range(rows.start, rows.stop)]
        weight_ih, weight_hh = (
            torch.stack([w[i] for w in own]) if bidirectional else own[0][i][None] for i in range(2)
        )
        bias = torch.stack([w[2] + w[3] for w in own]) if has_bias else None
        x = functional.dropout(x, dropout, training) if layer else x
        y, last = functions.lstm(
            x, weight_ih, weight_hh, bias, state=[s[rows] for s in state], time_major=True
        )
        x = y.flatten(2)
        states.append(last)
    x = x.contiguous()
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*states, strict=True))


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    functional.instance_norm: _instance_norm,
    **{getattr(functional, f"max_pool{rank}d"): functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
}


def _laid_out_like(result: Any, eager: Any) -> Any:
    order = sorted(range(eager.ndim), key=lambda axis: -dynamo.example_size(eager.stride(axis)))
    return result.permute(order).contiguous().permute([order.index(axis) for axis in range(eager.ndim)])


def _preferring(ours: Callable[..., Any], theirs: Callable[..., Any], eager: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["input"]
        result = None
        with suppress(TypeError, ValueError):  # arguments that only PyTorch takes
            result = ours(*args, **kwargs) if _is_usable(x) else None
        return theirs(*args, **kwargs) if result is None else _laid_out_like(result, eager)

    call.__name__ = call.__qualname__ = f"preferring_{theirs.__name__}"
    return call


def substitute(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and (ours := _SUBSTITUTES.get(node.target)):
            node.target = _preferring(ours, node.target, node.meta["example_value"])
    module.recompile()
