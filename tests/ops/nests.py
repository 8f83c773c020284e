"""Reductions by the fused block as an operation of their own, which otherwise only graphs reach."""

import math

from dparrays.kernels.blocks.fused import Fused
from dparrays.kernels.elementwise import IMPLEMENTATIONS
from dparrays.runtime import Operation
from dparrays.scalars.formulas import ROW, Fold, Loops, Steps, parametrized


def _formula(kind, count):
    steps = Steps()

    def fold(x, primitive="add"):
        return steps.add("reduce", "real", x, detail=Fold(primitive, ROW, ()))

    def mean(x):
        return steps.add("truediv", "real", fold(x), steps.add("number", "real", detail=float(count)))

    x = steps.input(0)
    if kind == "var":
        x = steps.add("square", "real", steps.add("sub", "real", x, mean(x)))
    return steps.finish(
        mean(x) if kind in ("mean", "var") else fold(x, "add" if kind == "sum" else "maximum")
    )


def _state(call, kind, axes):
    x = call.required("x")
    y = call.result("y", [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    y = y.view(x.shape, [0 if axis in axes else stride for axis, stride in enumerate(y.strides)])
    order = sorted(range(len(x.shape)), key=axes.__contains__)
    formula = _formula(kind, math.prod(x.shape[axis] for axis in axes))
    return Fused(*parametrized(formula), [x.pick(order)], [y.pick(order)], Loops(len(axes)))


_OPERATION = Operation("reduce", ("x",), _state, IMPLEMENTATIONS)


def reduce(x, kind, axes):
    """Of an array that is not empty."""
    return _OPERATION([x], kind, axes)["y"]
