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

    The change is made in place, unless `module` is itself such a layer. With `fuse`, an activation that
    follows a swapped layer in a `Sequential` moves into it. Parameters, hooks and `state_dict` keys stay as
    they are, and so does any layer that cannot be served.

    >>> import torch, dparrays.torch
    >>> dparrays.torch.convert(torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU()))[0].activation
    'silu'
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    return _convert(module, {}, fuse)


def _convert(module: nn.Module, done: dict[nn.Module, nn.Module], fuse: bool) -> nn.Module:
    """With `done`, a layer that is used in two places stays one layer."""
    if module not in done:
        kind = _replacement(module)
        done[module] = _twin(module, kind) if kind else module
        children = module._modules
        for name, child in list(children.items()):
            if child is not None and (converted := _convert(child, done, fuse)) is not child:
                children[name] = converted
        if fuse and type(module).forward is nn.Sequential.forward:
            _fuse(children)
    return done[module]


def _replacement(module: nn.Module) -> type | None:
    """A subclass may compute anything, so only PyTorch's own classes are swapped."""
    kind = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    unusual = getattr(module, "proj_size", 0) or getattr(module, "padding_mode", "zeros") != "zeros"
    if not kind or unusual or "forward" in vars(module):
        return None
    if parametrize.is_parametrized(module):  # such as by weight_norm: a class of its own holds the properties
        return type(type(module).__name__, (kind,), dict(vars(type(module))))
    return kind


def _twin(module: nn.Module, kind: type) -> nn.Module:
    """An instance of `kind` that shares the module's parameters, buffers and hooks."""
    twin: nn.Module = object.__new__(kind)
    vars(twin).update(vars(module), _compiled_call_impl=None)
    return twin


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
            # A twin again, since the layer may also stand somewhere without this activation.
            children[first] = _twin(layer, type(layer))
            children[second] = layers.Fused().train(following.training)
            vars(children[first]).update(activation=activation, absorbed=(following,))


def _watched(layer: nn.Module, following: nn.Module) -> bool:
    """Whether a hook expects to see the values between the two."""
    hooks = [(m._forward_hooks, m._backward_hooks, m._backward_pre_hooks) for m in (layer, following)]
    return any(map(any, hooks)) or bool(following._forward_pre_hooks) or "forward" in vars(following)
