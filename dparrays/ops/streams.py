"""One-dimensional convolutions over a signal that arrives in chunks."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..arrays import freeze
from ..kernels.blocks.copy import plan_copy
from ..layout import Layout, Tensor
from ..planning.plan import Plan
from ..planning.selector import Implementation
from ..runtime import Call, Operation
from ..scalars.activations import parse_activation, traced
from . import arguments, extents
from .arguments import ActivationLike, Array, Padding, PerAxis
from .convolution import conv, conv_transpose, weight_windows

Copies = list[tuple[Tensor, Tensor]]
_PASSED_ON = "stride", "dilation", "groups", "activation", "precision", "layout"  # to each chunk's call


def _chunk_layout(name: Any) -> Layout:
    layout = Layout.parse(name, len(name) if arguments.names_axes(name) else 3)
    if layout.spatial_rank != 1:
        raise ValueError(f"layout {name!r} must name one spatial axis")
    return layout


def _state_joining(call: Call, layout_name: object) -> Copies:
    layout, shape = _chunk_layout(layout_name), call.specs["x"].shape
    if len(shape) != len(layout.present):
        axes = "as its layout says" if arguments.names_axes(layout_name) else "batch, channels and samples"
        raise ValueError(f"chunk must have {len(layout.present)} axes ({axes}), not shape {shape}")
    parts = [layout.canonical(call.required(name)) for name in ("earlier chunks", "x") if name in call.specs]
    earlier, chunk = parts[0], parts[-1]
    if earlier.shape[:2] != chunk.shape[:2]:
        raise ValueError(f"chunk must keep the batch and channels {earlier.shape[:2]}, not {chunk.shape[:2]}")
    if earlier.dtype != chunk.dtype:
        raise TypeError(f"chunk must be {earlier.dtype} like the ones before, not {chunk.dtype}")
    total = sum(part.shape[4] for part in parts)
    joined = arguments.image_result(call, layout, (*chunk.shape[:4], total))
    starts = (0, total - chunk.shape[4])
    return [
        (part, joined.cut(4, start, start + part.shape[4]))
        for part, start in zip(parts, starts, strict=False)
    ]


def _plan_joining(copies: Copies, plan: Plan) -> None:
    for source, target in copies:
        plan_copy(plan, source, target)


_join = Operation(
    "join", ("x", "earlier chunks"), _state_joining, [Implementation("reference", "reference", _plan_joining)]
)


class _Stream(ABC):
    """Keeps the inputs from `_start` on, which are all that unreturned outputs can depend on."""

    _before: int  # padding
    _after: int

    def __init__(self, weight: Array, bias: Array | None, transposed: bool, given: dict[str, Any]) -> None:
        options = {name: given[name] for name in _PASSED_ON}
        self._weight, self._bias = freeze(weight), None if bias is None else freeze(bias)
        groups, shape = arguments.integer("groups", options["groups"], 1), self._weight.shape
        if len(shape) == 1:  # a plain filter suits any number of channels
            groups = max(math.prod(self._bias.shape), 1) if self._bias else 1
            shape = (groups, 1, *shape)
        (self._window,) = weight_windows(shape, 1, transposed, groups, options["stride"], options["dilation"])
        channels = shape[1] * groups if transposed else shape[0]
        if self._bias and self._bias.shape != (channels,):
            raise ValueError(
                f"bias must have shape ({channels},) (one for each output channel), not {self._bias.shape}"
            )
        parse_activation(traced(options["activation"]))
        arguments.precision(options["precision"])
        self._layout, self._options = _chunk_layout(options["layout"]), options
        self._nothing: Array = np.zeros(self._layout.shown((0, channels, 1, 1, 0)), np.float32)
        self._reset()

    def _reset(self) -> None:
        self._kept: Array | None = None
        self._start = self._inputs = self._outputs = 0

    def push(self, chunk: Array) -> Array:
        """Returns every further output that no later chunk can change or crop: possibly none."""
        kept = _join([chunk, self._kept], self._options["layout"])["out"]
        inputs = self._start + kept.shape[self._layout.axes[2]]
        stop = max(self._settled(inputs), self._outputs)
        result = self._emit(kept, inputs, stop)  # first, so that a bad chunk leaves the stream as it was
        start = min(max(self._first_input(stop), self._start), inputs)
        self._kept = self._cut(kept, start - self._start, None)
        self._start = start
        self._inputs = inputs
        self._outputs = stop
        return result

    def flush(self) -> Array:
        """Returns the remaining outputs, and makes the stream ready for a new signal."""
        stop = max(self._total(self._inputs), self._outputs)
        result = self._emit(self._kept, self._inputs, stop) if self._inputs else self._nothing
        self._reset()
        return result

    def _cut(self, array: Array, start: int, stop: int | None) -> Array:
        return array[(slice(None),) * self._layout.axes[2] + (slice(start, stop),)]

    def _emit(self, kept: Array, inputs: int, stop: int) -> Array:
        # With nothing due, one output is still computed: that checks the chunk, and gives the kind of array.
        result = self._compute(kept, inputs, max(stop - self._outputs, 1))
        self._nothing = self._cut(result, 0, 0)
        return result if stop > self._outputs else self._nothing

    @abstractmethod
    def _total(self, inputs: int) -> int:
        """The outputs of a signal of this length."""

    @abstractmethod
    def _settled(self, inputs: int) -> int:
        """The outputs that every signal which starts with these inputs has in common."""

    @abstractmethod
    def _first_input(self, output: int) -> int:
        """No earlier input reaches this output or a later one."""

    @abstractmethod
    def _compute(self, kept: Array, inputs: int, count: int) -> Array:
        """The next `count` outputs."""


class ConvStream(_Stream):
    """A 1-D `conv`, chunk by chunk: the outputs of `push` and `flush` join to those of one call.

    >>> import numpy as np, dparrays as dpa
    >>> stream = dpa.ConvStream([[[1, 10]]], padding="same")
    >>> stream.push(np.array([[[1.0, 2.0]]])), stream.push(np.array([[[3.0]]])), stream.flush()
    (array([[[21.]]]), array([[[32.]]]), array([[[3.]]]))
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: ActivationLike = None,
        precision: str = "float32",
        layout: str | None = None,
    ) -> None:
        super().__init__(weight, bias, False, locals())
        padding = extents.full_padding(padding, [self._window])
        self._same, window = extents.same_padding(padding), self._window
        ((self._before, self._after),) = extents.padding_pairs(padding, 1)
        if self._same:
            leading = {
                extents.split_padding(window.reach - rest, self._same)[0] for rest in (1, window.down_stride)
            }
            if len(leading) > 1:
                raise ValueError(
                    f"with a stride of {window.down_stride}, padding {padding!r} depends on the signal's "
                    "length, which a stream cannot know: give numbers"
                )
            (self._before,) = leading

    def _total(self, inputs: int) -> int:
        return -(-inputs // self._window.down_stride) if self._same else self._settled(inputs + self._after)

    def _settled(self, inputs: int) -> int:
        return (inputs + self._before - self._window.reach) // self._window.down_stride + 1 if inputs else 0

    def _first_input(self, output: int) -> int:
        return output * self._window.down_stride - self._before

    def _compute(self, kept: Array, inputs: int, count: int) -> Array:
        first = self._first_input(self._outputs)
        span = (count - 1) * self._window.down_stride + self._window.reach
        start, stop = (min(max(end, 0), inputs) for end in (first, first + span))
        before = min(max(-first, 0), span)
        part = self._cut(kept, start - self._start, stop - self._start)
        padding = [(before, span - before - stop + start)]
        return conv(part, self._weight, self._bias, padding=padding, **self._options)


class ConvTransposeStream(_Stream):
    """A 1-D `conv_transpose`, chunk by chunk: the outputs of `push` and `flush` join to those of one call.

    >>> import numpy as np, dparrays as dpa
    >>> stream = dpa.ConvTransposeStream([[[1, 10, 100]]], stride=2)
    >>> stream.push(np.array([[[1.0]]])), stream.push(np.array([[[2.0]]])), stream.flush()
    (array([[[ 1., 10.]]]), array([[[102.,  20.]]]), array([[[200.]]]))
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: ActivationLike = None,
        precision: str = "float32",
        layout: str | None = None,
    ) -> None:
        super().__init__(weight, bias, True, locals())
        # The padding is the same for every length, so any that is long enough will do.
        (axis,) = extents.spreading_axes([1 << 40], [self._window], padding, output_padding, None)
        self._before, self._after = axis.before, (1 << 40) * self._window.up_stride - axis.outputs

    def _total(self, inputs: int) -> int:
        return inputs * self._window.up_stride - self._after

    def _settled(self, inputs: int) -> int:
        return min(inputs * self._window.up_stride - self._before, self._total(inputs)) if inputs else 0

    def _first_input(self, output: int) -> int:
        return (output + self._before - self._window.reach + 1) // self._window.up_stride

    def _compute(self, kept: Array, inputs: int, count: int) -> Array:
        padding = [(self._outputs + self._before - self._start * self._window.up_stride, 0)]
        return conv_transpose(
            kept, self._weight, self._bias, padding=padding, output_size=count, **self._options
        )
