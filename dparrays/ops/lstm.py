"""The LSTM over sequences of different lengths, and its input projection."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..kernels.lstm import IMPLEMENTATIONS, PROJECTION_IMPLEMENTATIONS
from ..kernels.lstm.backward import IMPLEMENTATIONS as BACKWARD_IMPLEMENTATIONS
from ..kernels.lstm.cell import RECORD_ROWS
from ..layout import Tensor
from ..problems import Cell, Lstm, LstmBackward, Projection
from ..runtime import Call
from . import arguments, integers
from .arguments import Array
from .declaration import Bundle, Declaration, Kept, Named, Options
from .results import Gradients, Wanted
from .sequences import SequenceShapes


@dataclass(frozen=True, eq=False, repr=False)
class LstmRecord:
    """What `lstm` keeps for `lstm_backward`. Its contents are private."""

    _values: Array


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
    return LSTM_PROJECT(locals())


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
    return_saved: bool = False,
) -> Any:
    """One LSTM layer in one or two directions. Returns `y, (h, c)`, and with `return_saved` a record.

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
    return LSTM(locals())


def lstm_backward(
    grad: Array | None,
    *args: Any,
    grad_state: Sequence[Array | None] | None = None,
    saved: LstmRecord | None = None,
    wrt: Sequence[str] | None = None,
    **kwargs: Any,
) -> Gradients:
    """The gradients of `lstm`, given those of `y` and of the last `(h, c)`, and its own arguments.

    Any of the three may be None, for zero. `saved` takes the record of the same forward call, and
    spares running it again. `wrt` names the gradients to compute, among "x", "weight_ih",
    "weight_hh", "bias", "peephole" and "state".

    >>> import numpy as np, dparrays as dpa
    >>> x, weight = np.zeros((1, 2, 1)), np.ones((4, 1))
    >>> dpa.lstm_backward(np.ones((1, 2, 1)), x, weight, weight, lengths=[1]).x.ravel()
    array([0.25, 0.  ])
    """
    return LSTM_BACKWARD.call_with(grad, *args, grad_state=grad_state, saved=saved, wrt=wrt, **kwargs)


def _record_values(name: str, record: object) -> Sequence[Array | None]:
    if record is not None and not isinstance(record, LstmRecord):
        raise TypeError(f"{name} must be the record that lstm returned, not {type(record).__name__}")
    return [record._values if record else None]


def _state_pair(name: str, pair: object) -> Sequence[Array | None]:
    if pair is None:
        return None, None
    if not isinstance(pair, (tuple, list)):
        raise TypeError(f"{name} must be a pair (h, c), not {type(pair).__name__}")
    if len(pair) != 2:
        raise ValueError(f"{name} must be a pair (h, c), but has {len(pair)} members")
    return pair


def _state_projection(call: Call, options: Options) -> Projection:
    shapes = SequenceShapes(call, "weight", options.time_major)
    return Projection(
        x=shapes.x,
        weight=shapes.input_weight("weight"),
        bias=shapes.optional("bias", (4 * shapes.hidden,), "4H"),
        lengths=integers.lengths(call, shapes.batch, shapes.steps),
        y=shapes.sequence_result("out", 4 * shapes.hidden),
    )


def _state_lstm(call: Call, options: Options) -> Lstm:
    shapes, record = SequenceShapes(call, "weight_hh", options.time_major), None
    if arguments.flag("return_saved", options.return_saved):
        record = call.result("record", _record_shape(shapes), dtype=call.plan.real)
    results = shapes.sequence_result("y", shapes.hidden), shapes.state_result("h"), shapes.state_result("c")
    return _state_layer(shapes, results, record, options)


def _state_backward(call: Call, options: Options) -> LstmBackward:
    shapes = SequenceShapes(call, "weight_hh", options.time_major)
    wanted = Wanted(call, options.wrt, ("x", *_WEIGHTS, "state"))
    plan = call.plan
    saved = call.optional("saved", _record_shape(shapes), "of this call's record")
    state_shape = (shapes.batch, shapes.hidden)
    y, *last = map(
        plan.scratch, ((*shapes.x.shape[:3], shapes.hidden), *[(shapes.directions, *state_shape)] * 2)
    )
    forward = _state_layer(shapes, (y, *last), saved or plan.scratch(_record_shape(shapes)), options)
    grad = call.optional("grad", shapes.sequence_shape(shapes.hidden), "that of y")
    x_grad = wanted.gradient("x")

    def directed(name: str) -> Tensor | None:
        gradient = wanted.gradient(name)
        return gradient and shapes.directed(gradient)

    return LstmBackward(
        forward,
        saved is not None,
        grad and shapes.sequence(grad),
        tuple(shapes.optional(f"grad_state {part}", state_shape, "B, H") for part in "hc"),
        (directed("state h"), directed("state c")),
        x_grad and shapes.sequence(x_grad),
        *map(directed, _WEIGHTS),
    )


def _record_shape(shapes: SequenceShapes) -> tuple[int, ...]:
    return (*shapes.x.shape[:3], RECORD_ROWS, shapes.hidden)


def _state_layer(
    shapes: SequenceShapes, results: Sequence[Tensor], record: Tensor | None, options: Options
) -> Lstm:
    call = shapes.call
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
        lengths=integers.lengths(call, shapes.batch, shapes.steps),
        first_h=shapes.optional("state h", (shapes.batch, hidden), "B, H"),
        first_c=shapes.optional("state c", (shapes.batch, hidden), "B, H"),
        y=results[0],
        last_h=results[1],
        last_c=results[2],
        reverse=_reversal(options.reverse, shapes.directions),
        cell=_cell(options, "peephole" in call.specs, record is not None),
        clip=_limit(options.clip),
        record=record,
    )


def _reversal(reverse: object, directions: int) -> tuple[bool, ...]:
    if reverse is None:
        return (False, True)[:directions]
    flags = arguments.as_list(reverse)
    if flags is not None and len(flags) != directions:
        raise ValueError(f"reverse must have one entry for each of {directions} directions, not {len(flags)}")
    return tuple(arguments.flag("reverse", flag) for flag in flags or [reverse] * directions)


def _limit(clip: object) -> float:
    limit = math.inf if clip is None else arguments.real("clip", clip)
    if limit == 0:
        raise ValueError("clip must be above 0, or None for no clipping, not 0")
    return float(limit)


def _cell(options: Options, peephole: bool, records: bool) -> Cell:
    gates, clips = options.gates, options.clip is not None
    if not isinstance(gates, str):
        raise TypeError(f"gates must be a string such as 'ifgo', not {gates!r}")
    if sorted(gates.lower()) != sorted("ifgo"):
        raise ValueError(f"gates must be an order of the letters i, f, g and o, not {gates!r}")
    order = tuple(gates.lower().index(gate) for gate in "ifgo")
    return Cell(order, peephole, clips, arguments.flag("input_forget", options.input_forget), records)


def _collect(results: Named, arguments: Named) -> Any:
    outputs = results["y"], (results["h"], results["c"])
    return (*outputs, _as_record(results)) if arguments["return_saved"] else outputs


def _as_record(results: Named) -> LstmRecord:
    return LstmRecord(results["record"])


def _count_directions(operands: Named, _options: Named) -> int:
    shape: Sequence[int] = getattr(operands["weight_hh"], "shape", ())
    return int(shape[0]) if len(shape) == 3 else 1


_WEIGHTS = ("weight_ih", "weight_hh", "bias", "peephole")
_STATES = Bundle(lambda name: (f"{name} h", f"{name} c"), _state_pair)

LSTM_PROJECT = Declaration(lstm_project, _state_projection, PROJECTION_IMPLEMENTATIONS)
LSTM = Declaration(
    lstm,
    _state_lstm,
    IMPLEMENTATIONS,
    bundles={"state": _STATES},
    collect=_collect,
    kept=Kept("return_saved", ("record",), _as_record, large=True),
    count_axes=_count_directions,
)
LSTM_BACKWARD = LSTM.declare_backward(
    lstm_backward,
    _state_backward,
    BACKWARD_IMPLEMENTATIONS,
    of=("x", *_WEIGHTS, "state h", "state c"),
    seeds={"y": "grad", "h": "grad_state h", "c": "grad_state c"},
    bundles={"grad_state": _STATES, "saved": Bundle(lambda name: [name], _record_values)},
)
