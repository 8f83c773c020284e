"""The layers that `convert` puts in. Pickled models name these classes, so they must not move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..ops.arguments import ActivationLike
from . import dynamo, serving
from .custom import offer_substitute
from .functions import conv_transpose, group_norm, lstm

_OWN = ("activation", "absorbed", "_twins", "_compiled_call_impl")  # of each twin of a fused layer


def _is_mismatch(x: Tensor, weight: Tensor) -> bool:
    """A mistake, for PyTorch to report."""
    return weight.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type)


def _memory_format(*tensors: Tensor) -> torch.memory_format:
    """That of the result of PyTorch's own layer, on which a later `view` may depend."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].ndim, torch.contiguous_format)
    asks = any(tensor.is_contiguous(memory_format=last) and not tensor.is_contiguous() for tensor in tensors)
    return last if asks else torch.contiguous_format


def _autocast(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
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
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        make_traceable(self)


class Fused(nn.Identity):
    """Holds the place of an activation that the layer before it now applies."""


class Fusing(_Converted):
    """A layer that may have taken over the activation after it."""

    activation: ActivationLike = None
    absorbed: tuple[nn.Module, ...] = ()  # that activation's module, in a tuple so that it is no child
    _twins: Sequence[Fusing] = ()  # the objects that stand for this layer, itself included

    def with_activation(self, activation: ActivationLike, module: nn.Module) -> Fusing:
        """Another object for the same layer, which may also be held somewhere without this activation."""
        twins, twin = vars(self).setdefault("_twins", [self]), object.__new__(type(self))
        vars(twin).update(vars(self), activation=activation, absorbed=(module,), _compiled_call_impl=None)
        twins.append(twin)
        return twin

    def _sharing(self, name: str) -> Sequence[Fusing]:
        """Twins share their parameters, buffers and hooks, and keep their other attributes in step."""
        # A shallow copy, such as DataParallel's replica, has the list but is not in it.
        return self._twins if name not in _OWN and self in self._twins else [self]

    def __setattr__(self, name: str, value: Any) -> None:
        for layer in self._sharing(name):
            nn.Module.__setattr__(layer, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for layer in self._sharing(name):
            vars(layer).pop(name, None)

    def _activate_apart(self, y: Tensor) -> Tensor:
        for module in self.absorbed:
            y = module.forward(y)  # torch.fx refuses a call of a module that is no child
        return y

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")


class _ConvTranspose(Fusing):
    def forward(self: Any, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        # A parametrization runs each time that the weight is read.
        if not serving.takes_conv_transpose(self, input) or _is_mismatch(input, weight := self.weight):
            return self._activate_apart(super().forward(input, output_size))  # type: ignore[no-any-return]
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        x = input if input.ndim == rank + 2 else input[None]
        # The backward pass of a fused activation would have to convolve again.
        training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        order = _memory_format(x, weight)
        y: Tensor = conv_transpose(
            _autocast(x).contiguous(memory_format=order),
            _autocast(weight),
            self.bias,
            stride=_per_axis(self.stride),
            padding=_per_axis(self.padding),
            output_padding=_per_axis(extra),
            dilation=_per_axis(self.dilation),
            groups=self.groups,
            activation=None if training else self.activation,
        )
        if training and not torch.compiler.is_compiling():
            settings = self.stride, self.padding, extra, self.groups, self.dilation
            plain = getattr(torch, f"conv_transpose{rank}d")
            offer_substitute(y, lambda x, weight, bias, _: plain(x, weight, _like(bias, x), *settings))
        y = y.contiguous(memory_format=order)
        y = self._activate_apart(y) if training else y
        return y if input.ndim == rank + 2 else y[0]


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    pass


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    pass


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    pass


class GroupNorm(Fusing, nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not serving.takes_group_norm(self, input):
            return self._activate_apart(super().forward(input))
        x = _autocast(input, torch.float32) if input.is_cuda else input
        x = x.contiguous(memory_format=_memory_format(x))
        y: Tensor = group_norm(
            x, self.num_groups, self.weight, self.bias, eps=self.eps, activation=self.activation
        )
        if y.requires_grad and not torch.compiler.is_compiling():
            offer_substitute(y, self._in_pytorch)
        return y

    def _in_pytorch(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, _residual: None) -> Tensor:
        return self._activate_apart(
            torch.group_norm(x, self.num_groups, _like(weight, x), _like(bias, x), self.eps)
        )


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
        present = (
            torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
        )  # by step and sequence
        places = present.ravel().nonzero()[:, 0].to(data.device)
        x = (
            data.new_empty(present.numel(), data.shape[1])
            .index_copy_(0, places, data)
            .view(*present.shape, -1)
        )
        y, state = self._run(
            x, hx and self.permute_hidden(hx, packed.sorted_indices), present.sum(0), time_major=True
        )
        result = PackedSequence(y.flatten(0, 1).index_select(0, places), *packed[1:])
        return result, self.permute_hidden(state, packed.unsorted_indices)

    def _run(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None, lengths: Tensor | None, time_major: bool
    ) -> Any:
        x, directions, states = _autocast(x), 2 if self.bidirectional else 1, []
        for depth in range(self.num_layers):
            if depth:
                x = nn.functional.dropout(x, self.dropout, self.training)
            weights = [
                _autocast(_stacked(self._by_direction(name, depth))) for name in ("weight_ih", "weight_hh")
            ]
            bias = None
            if self.bias:  # added before they are stacked, or their two gradients would share memory
                pairs = zip(
                    self._by_direction("bias_ih", depth), self._by_direction("bias_hh", depth), strict=True
                )
                bias = _stacked([first + second for first, second in pairs])
            first = hx and [part[depth * directions : (depth + 1) * directions] for part in hx]
            y, last = lstm(
                x, weights[0], weights[1], bias, lengths=lengths, state=first, time_major=time_major
            )
            x = y.flatten(2)
            states.append(last)
        return x, (torch.cat([h for h, _ in states]), torch.cat([c for _, c in states]))

    def _by_direction(self, name: str, depth: int) -> list[Tensor]:
        return [
            getattr(self, f"{name}_l{depth}{suffix}") for suffix in ("", "_reverse")[: 1 + self.bidirectional]
        ]


dynamo.admit_recurrent(LSTM)


def _stacked(directions: list[Tensor]) -> Tensor:
    return torch.stack(directions) if len(directions) > 1 else directions[0][None]
