"""A convolution of one tap with channels last is a matrix product, which reads x where it lies."""

from __future__ import annotations

from ...planning.plan import DeviceInfo, Plan
from ...problems import Convolution
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.cpu.products import plan_matmul
from . import cpu_dense


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    x, y, residual = problem.x, problem.y, problem.residual or problem.y
    for window, padding, cells, outputs in zip(
        problem.windows, problem.padding, x.shape[2:], y.shape[2:], strict=True
    ):
        overhangs = (outputs - 1) * window.down_stride >= cells
        if (window.size, window.up_stride, padding) != (1, 1, 0) or overhangs:
            return "it takes one tap, without padding"
    if (x.strides[1], y.strides[1], residual.strides[1]) != (1, 1, 1):
        return "it needs channels last"
    if any(n > 1 and a != b for n, a, b in zip(y.shape, y.strides, residual.strides, strict=True)):
        return "the residual lies otherwise than the result"
    return cpu_dense.refuse(problem, device)


def plan_pointwise(problem: Convolution, plan: Plan) -> None:
    x, y, (groups, inputs, outputs) = problem.x, problem.y, problem.weight.shape[:3]
    pixels = y.shape[0], *y.shape[2:]
    steps = (
        stride * window.down_stride for stride, window in zip(x.strides[2:], problem.windows, strict=True)
    )
    a = x.view((*pixels, groups, inputs), (x.strides[0], *steps, inputs, 1))
    c = y.view((*pixels, groups, outputs), (y.strides[0], *y.strides[2:], outputs, 1))
    epilogue = Epilogue(problem.activation.function, problem.residual is not None)
    out = output(c, problem.residual, problem.activation.parameters)
    b, may_round = problem.weight.pick([0, 1, 2]), problem.precision == "half"
    plan_matmul(plan, a, b, problem.bias, None, c, epilogue=epilogue, out=out, may_round=may_round)
