"""A convolution of one tap with channels last is a matrix product, which reads x where it lies."""

from __future__ import annotations

from ...layout import Tensor
from ...plan import DeviceInfo, Plan
from ...problems import Convolution
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.cpu.products import plan_matmul
from . import cpu_dense


def _as_steps(problem: Convolution) -> list[Tensor]:
    """x, y and any residual as (sequence, step, group, channel), if two axes can reach all their pixels."""
    x, y, steps = problem.x, problem.y, [window.down_stride for window in problem.windows]
    picked = x.view(
        (*x.shape[:2], *y.shape[2:]),
        (*x.strides[:2], *(s * n for s, n in zip(x.strides[2:], steps, strict=True))),
    )
    images = [picked, y, *filter(None, [problem.residual])]
    axes: list[tuple[int, int]] = []  # from the innermost out: each one's first axis of the images, and size
    for axis in (axis for axis in (4, 3, 2, 0) if y.shape[axis] > 1):
        if axes and all(image.strides[axis] == image.strides[axes[-1][0]] * axes[-1][1] for image in images):
            axes[-1] = axes[-1][0], axes[-1][1] * y.shape[axis]
        else:
            axes.append((axis, y.shape[axis]))
    if len(axes) > 2:
        return []
    (inner, length), (outer, count), *_ = [*axes, (0, 1), (0, 1)]
    return [
        image.view((count, length, image.shape[1]), (image.strides[outer], image.strides[inner], 1)).split(
            2, problem.groups
        )
        for image in images
    ]


def refuse(problem: Convolution, device: DeviceInfo) -> str | None:
    x, y, residual = problem.x, problem.y, problem.residual or problem.y
    for window, padding, cells, outputs in zip(
        problem.windows, problem.padding, x.shape[2:], y.shape[2:], strict=True
    ):
        if (window.size, window.up_stride, padding) != (1, 1, 0) or (
            outputs - 1
        ) * window.down_stride >= cells:
            return "it takes one tap, without padding"
    if any(image.strides[1] != 1 for image in (x, y, residual)):
        return "it needs channels last"
    steps = _as_steps(problem)
    if not steps or any(
        n > 1 and a != b for n, a, b in zip(y.shape, y.strides, residual.strides, strict=True)
    ):
        return "the pixels are not evenly spaced"
    return cpu_dense.refuse(problem, device)


def plan_pointwise(problem: Convolution, plan: Plan) -> None:
    a, c, *residual = _as_steps(problem)
    epilogue = Epilogue(problem.activation.function, bool(residual))
    out = output(c, problem.residual, problem.activation.parameters)
    weight, lengths = problem.weight.pick([0, 1, 2]), plan.full_lengths(*a.shape[:2])
    plan_matmul(plan, a, weight, problem.bias, lengths, c, clears=False, epilogue=epilogue, out=out)
