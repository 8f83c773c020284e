"""The LSTM over sequences of different lengths, and its input projection."""

from __future__ import annotations

from collections.abc import Sequence

from ..dispatch import Call, Operation
from ..kernels.lstm import IMPLEMENTATIONS, PROJECTION_IMPLEMENTATIONS
from ..layout import Tensor
from ..problems import Cell, Lstm, Projection
from . import arguments
from .arguments import Array


def lstm_project(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    lengths: Array | None = None,
    time_major: bool = False,
    out: Array | None = None,
) -> Array:
    """`weight @ x + bias` for every step before a sequence's length, and zero after it.

    `x` is `(B, T, I)` or `(B, T, D, I)`, `weight` `(D, 4H, I)` and the result `(B, T, D, 4H)`.
    `lstm` takes the result as `x` when its `weight_ih` is None.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.lstm_project(np.ones((1, 2, 3)), np.ones((4, 3)), lengths=[1])
    array([[[3., 3., 3., 3.],
            [0., 0., 0., 0.]]])
    """
    return _projection([x, weight, bias, lengths, out], time_major).get("out", out)


def lstm(
    x: Array,
    weight_ih: Array | None,
    weight_hh: Array,
    bias: Array | None = None,
    *,
    lengths: Array | None = None,
    state: Sequence[Array | None] | None = None,
    reverse: bool | Sequence[bool] | None = None,
    gates: str = "ifgo",
    peephole: Array | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    time_major: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """One LSTM layer in one or two directions. Returns `y, (h, c)`.

    `x` is `(B, T, I)` or `(B, T, D, I)`, the weights `(D, 4H, I)` and `(D, 4H, H)`, `bias`
    `(D, 4H)`, the states `(D, B, H)` and `y` `(B, T, D, H)`. Weights without the D axis drop it
    from every shape. Steps at or past a sequence's length are not read, and come out zero. The
    second direction runs backwards from each sequence's own end, unless `reverse` says otherwise.

    >>> import numpy as np, dparrays as dpa
    >>> x = np.array([[[1.0], [2.0], [9.0]]])
    >>> y, (h, c) = dpa.lstm(x, np.ones((4, 1)), np.full((4, 1), 0.5), lengths=[2], reverse=True)
    >>> y.ravel().round(4)
    array([0.6868, 0.6083, 0.    ])
    """
    if state is not None and not isinstance(state, (tuple, list)):
        raise TypeError(f"state must be a pair (h, c), not {type(state).__name__}")
    if state is not None and len(state) != 2:
        raise ValueError(f"state must be a pair (h, c), but has {len(state)} members")
    operands = [x, weight_ih, weight_hh, bias, peephole, lengths, *(state or (None, None))]
    results = _lstm(operands, reverse, gates, clip, input_forget, time_major)
    return results["y"], (results["h"], results["c"])


class _Shapes:
    """Adds and drops the direction axis, and swaps batch and time, between caller and kernels."""

    def __init__(self, call: Call, weight: str, time_major: object) -> None:
        self.call, self.time_major = call, arguments.flag("time_major", time_major)
        shape = call.required(weight).shape
        if len(shape) not in (2, 3) or shape[-2] % 4:
            raise ValueError(f"{weight} must be (4H, features) or (D, 4H, features), not {shape}")
        self.direction_axis, self.hidden = shape[:-2], shape[-2] // 4
        self.directions = shape[0] if self.direction_axis else 1
        if self.directions not in (1, 2):
            raise ValueError(f"{weight} must have 1 or 2 directions on its first axis, not shape {shape}")
        self.x = self._input()
        self.batch, self.steps = self.x.shape[:2]

    def _input(self) -> Tensor:
        x = self.call.required("x")
        separate = len(x.shape) == 4 and x.shape[2:3] == self.direction_axis
        if len(x.shape) != 3 and not separate:
            axes = "T, B" if self.time_major else "B, T"
            other = f" or ({axes}, {self.directions}, I)" if self.direction_axis else ""
            raise ValueError(f"x must be ({axes}, I){other} for these weights, not {x.shape}")
        x = self._sequence(x)
        return x.view((*x.shape[:2], self.directions, x.shape[3]), x.strides)

    def _sequence(self, tensor: Tensor) -> Tensor:
        leading = (1, 0) if self.time_major else (0, 1)
        return tensor.pick([*leading, 2, 3] if len(tensor.shape) == 4 else [*leading, None, 2])

    def _directed(self, tensor: Tensor) -> Tensor:
        return tensor if self.direction_axis else tensor.pick([None, *range(len(tensor.shape))])

    def required(self, name: str, shape: Sequence[int], meaning: str) -> Tensor:
        meaning = f"D, {meaning}" if self.direction_axis else meaning
        return self._directed(self.call.shaped(name, (*self.direction_axis, *shape), meaning))

    def optional(self, name: str, shape: Sequence[int], meaning: str) -> Tensor | None:
        return self.required(name, shape, meaning) if name in self.call.specs else None

    def input_weight(self, name: str) -> Tensor:
        return self.required(name, (4 * self.hidden, self.x.shape[3]), "4H, the features of x")

    def sequence_result(self, name: str, features: int) -> Tensor:
        leading = self.call.given("x").shape[:2]
        return self._sequence(self.call.result(name, (*leading, *self.direction_axis, features)))

    def state_result(self, name: str) -> Tensor:
        return self._directed(self.call.result(name, (*self.direction_axis, self.batch, self.hidden)))


def _state_projection(call: Call, time_major: object) -> Projection:
    shapes = _Shapes(call, "weight", time_major)
    return Projection(
        x=shapes.x,
        weight=shapes.input_weight("weight"),
        bias=shapes.optional("bias", (4 * shapes.hidden,), "4H"),
        lengths=call.lengths(shapes.batch, shapes.steps),
        y=shapes.sequence_result("out", 4 * shapes.hidden),
    )


def _state_lstm(
    call: Call, reverse: object, gates: object, clip: object, input_forget: object, time_major: object
) -> Lstm:
    shapes = _Shapes(call, "weight_hh", time_major)
    hidden, projected = shapes.hidden, "weight_ih" not in call.specs
    weight_hh = shapes.required("weight_hh", (4 * hidden, hidden), "4H, H")
    if projected and shapes.x.shape[3] != 4 * hidden:
        raise ValueError(
            f"x must have 4H = {4 * hidden} features if weight_ih is None, not {shapes.x.shape[3]}"
        )
    return Lstm(
        x=shapes.x,
        weight_ih=None if projected else shapes.input_weight("weight_ih"),
        weight_hh=weight_hh,
        bias=shapes.optional("bias", (4 * hidden,), "4H"),
        peephole=shapes.optional("peephole", (3 * hidden,), "3H"),
        lengths=call.lengths(shapes.batch, shapes.steps),
        first_h=shapes.optional("state h", (shapes.batch, hidden), "B, H"),
        first_c=shapes.optional("state c", (shapes.batch, hidden), "B, H"),
        y=shapes.sequence_result("y", hidden),
        last_h=shapes.state_result("h"),
        last_c=shapes.state_result("c"),
        reverse=_reversal(reverse, shapes.directions),
        cell=_cell(gates, "peephole" in call.specs, clip, input_forget),
    )


def _reversal(reverse: object, directions: int) -> tuple[bool, ...]:
    if reverse is None:
        return (False, True)[:directions]
    flags = arguments.as_list(reverse)
    if flags is not None and len(flags) != directions:
        raise ValueError(f"reverse must have one entry for each of {directions} directions, not {len(flags)}")
    return tuple(arguments.flag("reverse", flag) for flag in flags or [reverse] * directions)


def _cell(gates: object, peephole: bool, clip: object, input_forget: object) -> Cell:
    if not isinstance(gates, str):
        raise TypeError(f"gates must be a string such as 'ifgo', not {gates!r}")
    if sorted(gates.lower()) != sorted("ifgo"):
        raise ValueError(f"gates must be an order of the letters i, f, g and o, not {gates!r}")
    limit = None if clip is None else arguments.real("clip", clip)
    if limit == 0:
        raise ValueError("clip must be above 0, or None for no clipping, not 0")
    order = tuple(gates.lower().index(gate) for gate in "ifgo")
    return Cell(order, peephole, limit, arguments.flag("input_forget", input_forget))


_projection = Operation(
    "lstm_project", ("x", "weight", "bias", "lengths", "out"), _state_projection, PROJECTION_IMPLEMENTATIONS
)
_lstm = Operation(
    "lstm",
    ("x", "weight_ih", "weight_hh", "bias", "peephole", "lengths", "state h", "state c"),
    _state_lstm,
    IMPLEMENTATIONS,
)
