"""Swaps a model's layers for those of `layers`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ..ops.arguments import ActivationLike
from . import layers

_REPLACEMENTS: dict[type, type] = {
    nn.ConvTranspose1d: layers.ConvTranspose1d,
    nn.ConvTranspose2d: layers.ConvTranspose2d,
    nn.ConvTranspose3d: layers.ConvTranspose3d,
    nn.GroupNorm: layers.GroupNorm,
    nn.LSTM: layers.LSTM,
}
_ACTIVATIONS: dict[type, Callable[[Any], ActivationLike]] = {
    nn.ELU: lambda module: ("elu", module.alpha),
    nn.GELU: lambda module: "gelu_tanh" if module.approximate == "tanh" else "gelu",
    nn.Hardsigmoid: lambda _: "hardsigmoid",
    nn.Hardswish: lambda _: "hardswish",
    nn.Hardtanh: lambda module: ("hardtanh", module.min_val, module.max_val),
    nn.LeakyReLU: lambda module: ("leaky_relu", module.negative_slope),
    nn.Mish: lambda _: "mish",
    nn.ReLU: lambda _: "relu",
    nn.ReLU6: lambda _: "relu6",
    nn.SELU: lambda _: "selu",
    nn.SiLU: lambda _: "silu",
    nn.Sigmoid: lambda _: "sigmoid",
    nn.Softplus: lambda module: "softplus" if module.beta == 1 and module.threshold >= 20 else None,
    nn.Softsign: lambda _: "softsign",
    nn.Tanh: lambda _: "tanh",
}


def convert(module: nn.Module, *, fuse: bool = True) -> nn.Module:
    """Swap the ConvTranspose, GroupNorm and LSTM layers of `module` for dparrays' own, and return it.

    The change is made in place. With `fuse`, an activation that follows a swapped layer in a `Sequential`
    moves into it. Parameters, hooks and `state_dict` keys stay as they are, and so does any layer that
    cannot be served. A swapped layer leaves to PyTorch the calls that it would not speed up.

    >>> import torch, dparrays.torch
    >>> dparrays.torch.convert(torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU()))[0].activation
    'silu'
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    for layer in module.modules():
        if kind := _replacement(layer):
            layer.__class__ = kind  # the same object, since plain lists and other models may hold it too
            layers.make_traceable(layer)
    for container in list(module.modules()):
        if fuse and type(container).forward is nn.Sequential.forward:
            _fuse(container._modules)
    return module


def _replacement(module: nn.Module) -> type | None:
    """A subclass may compute anything, so only PyTorch's own classes are swapped."""
    kind = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    unusual = getattr(module, "proj_size", 0) or getattr(module, "padding_mode", "zeros") != "zeros"
    if not kind or unusual or "forward" in vars(module):
        return None
    if parametrize.is_parametrized(module):  # such as by weight_norm: a class of its own holds the properties
        return type(type(module).__name__, (kind,), dict(vars(type(module))))
    return kind


def _fuse(children: dict[str, Any]) -> None:
    for first, second in itertools.pairwise(list(children)):
        layer, following = children[first], children[second]
        activation = _ACTIVATIONS.get(type(following), lambda _: None)(following)
        if (
            activation
            and isinstance(layer, layers.Fusing)
            and not layer.absorbed
            and not _watched(layer, following)
        ):
            children[first] = layer.with_activation(activation, following)
            children[second] = layers.Fused().train(following.training)


def _watched(layer: nn.Module, following: nn.Module) -> bool:
    """Whether a hook expects to see the values between the two."""
    hooks = [(m._forward_hooks, m._backward_hooks, m._backward_pre_hooks) for m in (layer, following)]
    return any(map(any, hooks)) or bool(following._forward_pre_hooks) or "forward" in vars(following)
