"""The layers that `convert` puts in. Pickled models name these classes, so they must not move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import dynamo, serving
from .custom import offer_substitute
from .functions import conv_transpose, group_norm, lstm


def _is_mismatch(x: Tensor, weight: Tensor) -> bool:
    """A mistake, for PyTorch to report."""
    return weight.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type)


def _memory_format(*tensors: Tensor) -> torch.memory_format:
    """That of the result of PyTorch's own layer, on which a later `view` may depend."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].ndim, torch.contiguous_format)
    asks = any(tensor.is_contiguous(memory_format=last) and not tensor.is_contiguous() for tensor in tensors)
    return last if asks else torch.contiguous_format


def autocast(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As PyTorch's own layer would receive it: in this type, or by default the lower precision."""
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(dtype or torch.get_autocast_dtype(x.device.type))


def _like(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.to(x.dtype)


def _per_axis(values: Sequence[int]) -> int | Sequence[int]:
    """PyTorch lets a single value in a tuple serve every axis."""
    return values[0] if len(values) == 1 else values


def make_traceable(layer: Any) -> None:
    settings = vars(layer)
    # torch.fx records one call of a layer that says it is from torch.nn, and traces into any other.
    settings["__module__"] = nn.__name__
    # torch.compile takes NumPy's numbers for tensors.
    settings |= {name: _without_numpy(settings[name]) for name in layer.__constants__ if name in settings}


def _without_numpy(setting: Any) -> Any:
    if isinstance(setting, tuple):
        return tuple(map(_without_numpy, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


class _Converted(nn.Module):
    # Stored models may have the next activation here, and `Fused` in its place. In a tuple it is no child.
    absorbed: tuple[nn.Module, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: value for name, value in state.items() if name not in ("activation", "_twins")}
        super().__setstate__(kept)  # type: ignore[no-untyped-call]
        make_traceable(self)

    def _activate(self, y: Tensor) -> Tensor:
        for module in self.absorbed:
            y = module.forward(y)  # torch.fx refuses a call of a module that is no child
        return y

    def extra_repr(self) -> str:
        return ", then ".join([super().extra_repr(), *map(repr, self.absorbed)])


class Fused(nn.Identity):
    """In a stored model, holds the place of an activation that the layer before it applies."""


class _ConvTranspose(_Converted):
    def forward(self: Any, input: Tensor, output_size: Sequence[int] | None = None) -> Any:
        rank = len(self.kernel_size)
        # A parametrization runs each time that the weight is read.
        if not serving.takes_conv_transpose(self, input) or _is_mismatch(input, weight := self.weight):
            return self._activate(super().forward(input, output_size))
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        x = input if input.ndim == rank + 2 else input[None]
        order = _memory_format(x, weight)
        y: Tensor = conv_transpose(
            autocast(x).contiguous(memory_format=order),
            autocast(weight),
            self.bias,
            stride=_per_axis(self.stride),
            padding=_per_axis(self.padding),
            output_padding=_per_axis(extra),
            dilation=_per_axis(self.dilation),
            groups=self.groups,
        )
        if y.requires_grad and not torch.compiler.is_compiling():
            settings = self.stride, self.padding, extra, self.groups, self.dilation
            plain = getattr(torch, f"conv_transpose{rank}d")
            offer_substitute(y, lambda x, weight, bias, _: plain(x, weight, _like(bias, x), *settings))
        y = self._activate(y.contiguous(memory_format=order))
        return y if input.ndim == rank + 2 else y[0]


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    pass


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    pass


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    pass


class GroupNorm(_Converted, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not serving.takes_group_norm(self, input):
            return self._activate(super().forward(input))
        x = autocast(input, torch.float32) if input.is_cuda else input
        x = x.contiguous(memory_format=_memory_format(x))
        y: Tensor = group_norm(x, self.num_groups, self.weight, self.bias, eps=self.eps)
        if y.requires_grad and not torch.compiler.is_compiling():
            offer_substitute(y, self._in_pytorch)
        return self._activate(y)

    def _in_pytorch(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, _residual: None) -> Tensor:
        return torch.group_norm(x, self.num_groups, _like(weight, x), _like(bias, x), self.eps)


class LSTM(_Converted, nn.LSTM):
    weight_ih_l0: Tensor

    def forward(self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None) -> Any:
        data = input.data if isinstance(input, PackedSequence) else input
        if (
            not serving.takes_lstm(self, input)
            or _is_mismatch(data, self.weight_ih_l0)
            or (hx and any(part.ndim != (input.ndim if isinstance(input, Tensor) else 3) for part in hx))
        ):
            return super().forward(input, hx)
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx)
        if input.ndim == 3:
            self._check(input, hx, None)
            return self._run(input, hx, None, time_major=not self.batch_first)
        axis = 0 if self.batch_first else 1
        y, (h, c) = self.forward(input.unsqueeze(axis), hx and (hx[0][:, None], hx[1][:, None]))
        return y.squeeze(axis), (h[:, 0], c[:, 0])

    def _check(self, data: Tensor, hx: tuple[Tensor, Tensor] | None, batch_sizes: Tensor | None) -> None:
        if hx is None:
            self.check_input(data, batch_sizes)
        else:
            self.check_forward_args(data, hx, batch_sizes)

    def _run_packed(self, packed: PackedSequence, hx: tuple[Tensor, Tensor] | None) -> Any:
        data, batch_sizes = packed.data, packed.batch_sizes
        self._check(data, hx, batch_sizes)
        present = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]  # (step, sequence)
        places = present.ravel().nonzero()[:, 0].to(data.device)
        x = data.new_empty(present.numel(), data.shape[1]).index_copy_(0, places, data)
        first = hx and self.permute_hidden(hx, packed.sorted_indices)
        y, state = self._run(x.view(*present.shape, -1), first, present.sum(0), time_major=True)
        result = PackedSequence(y.flatten(0, 1).index_select(0, places), *packed[1:])
        return result, self.permute_hidden(state, packed.unsorted_indices)

    def _run(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None, lengths: Tensor | None, time_major: bool
    ) -> Any:
        weights = [getattr(self, name) for name in self._flat_weights_names]
        dropout = self.dropout if self.training else 0.0
        return stacked_lstm(
            autocast(x), hx, weights, self.num_layers, self.bias, dropout, lengths, time_major
        )


dynamo.admit_recurrent(LSTM)


def stacked_lstm(
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    layers: int,
    has_bias: bool,
    dropout: float,
    lengths: Tensor | None = None,
    time_major: bool = True,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """All layers of an LSTM, whose `weights` are listed as in `nn.LSTM`: by layer, direction and kind."""
    kinds, states = 4 if has_bias else 2, []
    directions = len(weights) // (layers * kinds)
    if torch.is_grad_enabled() and not (time_major and x.is_contiguous()):
        x = x.clone()  # PyTorch saves a copy, so the caller may write to the original
    for depth in range(layers):
        rows = range(depth * directions, (depth + 1) * directions)
        own = [weights[row * kinds : (row + 1) * kinds] for row in rows]
        weight_ih, weight_hh = [autocast(_stacked([each[kind] for each in own])) for kind in range(2)]
        # Added before they are stacked, or their two gradients would share memory.
        bias = _stacked([each[2] + each[3] for each in own]) if has_bias else None
        first = state and [part[rows.start : rows.stop] for part in state]
        x = nn.functional.dropout(x, dropout) if depth and dropout else x
        y, last = lstm(x, weight_ih, weight_hh, bias, lengths=lengths, state=first, time_major=time_major)
        x = y.flatten(2)
        states.append(last)
    return x, (torch.cat([h for h, _ in states]), torch.cat([c for _, c in states]))


def _stacked(directions: list[Tensor]) -> Tensor:
    return torch.stack(directions) if len(directions) > 1 else directions[0][None]
