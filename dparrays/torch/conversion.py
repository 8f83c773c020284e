"""Swaps a model's layers for those of `layers`."""

from __future__ import annotations

from torch import nn
from torch.nn.utils import parametrize

from . import layers

_REPLACEMENTS: dict[type, type] = {
    nn.ConvTranspose1d: layers.ConvTranspose1d,
    nn.ConvTranspose2d: layers.ConvTranspose2d,
    nn.ConvTranspose3d: layers.ConvTranspose3d,
    nn.GroupNorm: layers.GroupNorm,
    nn.LSTM: layers.LSTM,
}


def convert(module: nn.Module, *, fuse: bool = True) -> nn.Module:
    """Swap the ConvTranspose, GroupNorm and LSTM layers of `module` for dparrays' own, and return it.

    The change is made in place. Parameters, hooks and `state_dict` keys stay as they are, and so does any
    layer that cannot be served. A swapped layer leaves to PyTorch the calls that it would not speed up.
    `fuse` has no effect: it is `torch.compile`'s backend that fuses activations.

    >>> import torch, dparrays.torch
    >>> type(dparrays.torch.convert(torch.nn.GroupNorm(2, 4)))
    <class 'dparrays.torch.layers.GroupNorm'>
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    for layer in module.modules():
        if kind := _replacement(layer):
            layer.__class__ = kind  # the same object, since plain lists and other models may hold it too
            layers.make_traceable(layer)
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
