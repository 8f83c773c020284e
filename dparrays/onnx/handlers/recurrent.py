"""Recurrent layers. An LSTM with the usual activations is one operation, and the others are unrolled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...graph.moving import pick, stack
from ...graph.nodes import Value
from ...ops.linear import LINEAR
from ...ops.lstm import LSTM
from ..table import Unsupported, handler
from ..translation import Translation
from .common import chosen
from .elementwise import ACTIVATIONS

Function = Callable[..., Value]

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {name.lower(): function for name, function in ACTIVATIONS.items()}
_ACTIVATIONS["affine"] = lambda step, x, alpha=1, beta=0: step("linear", x, alpha, beta)
_ACTIVATIONS["scaledtanh"] = lambda step, x, alpha=1, beta=1: step(
    "mul", step("tanh", step("mul", x, beta)), alpha
)
_MOST_STEPS = 64  # beyond them, translating each new length takes longer than the reference's loop


def _activations(t: Translation, names: Sequence[str], **lists: Iterator[float]) -> Iterator[Function]:
    """Each takes the next alpha and beta, if it has such a parameter."""
    for name in names:
        if function := _ACTIVATIONS.get(name.lower()):
            own = inspect.signature(function).parameters
            numbers = {key: next(values, own[key].default) for key, values in lists.items() if key in own}
            yield functools.partial(function, t.graph.map, **numbers)
        else:
            yield functools.partial(t.graph.map, name.lower())


def _parts(t: Translation, x: Value, size: int, axis: int = -1) -> list[Value]:
    return [t.graph.cut(x, axis, slice(at, at + size)) for at in range(0, x.shape[axis], size)]


class _Cell:
    """One direction. Its methods take a step's projected input and the state, and give the new state."""

    def __init__(
        self, t: Translation, r: Value, bias: Value, peephole: Value | None, functions: list[Function]
    ) -> None:
        self.t, self.step, self.r, self.bias, self.peephole = t, t.graph.map, r, bias, peephole
        self.size, self.functions, self.options = r.shape[-1], functions, t.node.attributes

    def product(self, h: Value, gates: slice = slice(None)) -> Value:
        weight, bias = (self.t.graph.cut(x, 0, gates) for x in (self.r, self.bias))
        return self.t.graph.call(LINEAR, x=h, weight=weight, bias=bias, precision=self.t.precision)

    def gate(self, function: int, *terms: Value) -> Value:
        total, limit = functools.reduce(functools.partial(self.step, "add"), terms), self.options.get("clip")
        return self.functions[function](self.step("clamp", total, -limit, limit) if limit else total)

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, x, self.product(h))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        step, first, last = self.step, slice(2 * self.size), slice(2 * self.size, None)
        z, r = _parts(self.t, self.gate(0, self.t.graph.cut(x, -1, first), self.product(h, first)), self.size)
        is_linear = self.options.get("linear_before_reset")
        kept = step("mul", r, self.product(h, last)) if is_linear else self.product(step("mul", r, h), last)
        new = self.gate(1, self.t.graph.cut(x, -1, last), kept)
        return [step("add", step("mul", step("sub", 1, z), new), step("mul", z, h))]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        step, sums = self.step, _parts(self.t, self.step("add", x, self.product(h)), self.size)
        peeps = _parts(self.t, self.peephole, self.size) if self.peephole else []

        def gate(at: int, cell: Value) -> Value:
            return self.gate(0, sums[at], *(step("mul", p, cell) for p in peeps[at : at + 1]))

        forget = step("sub", 1, gate(0, c)) if self.options.get("input_forget") else gate(2, c)
        c = step("add", step("mul", forget, c), step("mul", gate(0, c), self.gate(1, sums[3])))
        return [step("mul", gate(1, c), self.functions[2](c)), c]


def _unrolled(
    t: Translation,
    cell: Callable[..., list[Value]],
    x: Value,
    state: list[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """All outputs, and the last state."""
    graph, outputs, order = t.graph, [], -1 if reverse else 1
    for at in range(x.shape[0])[::order]:
        new = cell(pick(graph, x, 0, at), *state)
        if not lengths:
            outputs.append(new[0])
            state = new
            continue
        goes_on = graph.map("gt", graph.along(lengths, 0, 2), at, dtype="bool")
        choose = functools.partial(graph.map, "select", goes_on, dtype=x.dtype)
        outputs.append(choose(new[0], 0))
        state = [*map(choose, new, state)]
    return [stack(graph, outputs[::order], 0), *state]


@handler(*_USUAL)
def recurrent(
    t: Translation,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peephole: Value | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    **options: Any,
) -> list[Value]:
    graph, op, reversals = t.graph, t.node.op, chosen(_REVERSALS, direction)
    usual = _USUAL[op] * len(reversals)
    is_usual = [*activations[: len(usual)]] in ([], usual)
    x, h, c = (v and graph.permute(v, [1, 0, 2]) if layout else v for v in (x, h, c))  # type: ignore[assignment]
    biases = _parts(t, bias or graph.full([len(reversals), 2 * w.shape[1]], 0, x.dtype), w.shape[1])
    if op == "LSTM" and is_usual:
        operands = {"x": x, "weight_ih": w, "weight_hh": r, "bias": bias and graph.map("add", *biases)}
        operands |= {"lengths": lengths, "state h": h, "state c": c, "peephole": peephole}
        found = graph.results(
            LSTM, options | operands | {"reverse": reversals, "gates": "iofg", "time_major": True}
        )
        y, state = found["y"], [found["h"], found["c"]]
    elif is_usual and not lengths and "clip" not in options and x.shape[0] > _MOST_STEPS:
        raise Unsupported(f"it has more than {_MOST_STEPS} steps")  # the reference ignores those options
    else:
        lists = {key: iter(options.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
        functions, count, results = [*_activations(t, activations or usual, **lists)], len(_USUAL[op]), []
        for d, reverse in enumerate(reversals):
            own = [v and pick(graph, v, 0, d) for v in (w, biases[0], r, biases[1], peephole, h, c)]
            cell = getattr(_Cell(t, *own[2:5], functions[d * count :]), op.lower())  # type: ignore[arg-type,call-arg]
            first = [
                v or graph.full([x.shape[1], r.shape[2]], 0, x.dtype) for v in own[5 : 6 + (op == "LSTM")]
            ]
            projected = graph.call(LINEAR, x=x, weight=own[0], bias=own[1], precision=t.precision)
            results.append(_unrolled(t, cell, projected, first, lengths, reverse))
        y, *state = (
            stack(graph, parts, 0 if at else 2) for at, parts in enumerate(zip(*results, strict=True))
        )
    if layout:
        return [graph.permute(y, [1, 0, 2, 3]), *(graph.permute(v, [1, 0, 2]) for v in state)]
    return [graph.permute(y, [0, 2, 1, 3]), *state]
