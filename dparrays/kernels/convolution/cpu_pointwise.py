"""A convolution of one tap with channels last is a matrix product, which reads x where it lies."""

from __future__ import annotations

from ...dtypes import HALF_TYPES
from ...layout import Tensor
from ...planning.plan import DeviceInfo, Plan
from ...problems import Convolution
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.cpu.products import Gaps, plan_matmul
from . import cpu_dense


def _merged_axes(images: list[Tensor]) -> list[tuple[int, int]]:
    """Of the pixels, from the innermost out: each one's first axis of the images, and its size."""
    axes, shape = list[tuple[int, int]](), images[0].shape
    for axis in (axis for axis in (4, 3, 2, 0) if shape[axis] > 1):
        if axes and all(image.strides[axis] == image.strides[axes[-1][0]] * axes[-1][1] for image in images):
            axes[-1] = axes[-1][0], axes[-1][1] * shape[axis]
        else:
            axes.append((axis, shape[axis]))
    return axes


def _as_steps(problem: Convolution) -> tuple[list[Tensor], Gaps] | None:
    """x, y and any residual as (sequence, step, group, channel), if two axes can reach all their pixels.

    A stride over an odd number of rows takes a third axis in x alone, which the gaps stand for.
    """
    x, y, steps = problem.x, problem.y, [window.down_stride for window in problem.windows]
    picked = x.view(
        (*x.shape[:2], *y.shape[2:]),
        (*x.strides[:2], *(s * n for s, n in zip(x.strides[2:], steps, strict=True))),
    )
    images, gaps = [picked, y, *filter(None, [problem.residual])], Gaps()
    (inner, length), (outer, count), (third, repeats), (_, rest), *_ = [*_merged_axes(images), *[(0, 1)] * 4]
    if repeats > 1:
        before, *others = (image.strides[third] - count * image.strides[outer] for image in images)
        if rest > 1 or any(others) or x.dtype in HALF_TYPES or x.dtype != y.dtype:
            return None
        count, gaps = count * repeats, Gaps(every=count, elements=before)
    views = (t.view((count, length, t.shape[1]), (t.strides[outer], t.strides[inner], 1)) for t in images)
    return [view.split(2, problem.groups) for view in views], gaps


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
    steps = _as_steps(problem)
    assert steps
    (a, c, *residual), gaps = steps
    epilogue = Epilogue(problem.activation.function, bool(residual))
    out = output(c, problem.residual, problem.activation.parameters)
    weight, lengths = problem.weight.pick([0, 1, 2]), plan.full_lengths(*a.shape[:2])
    plan_matmul(
        plan, a, weight, problem.bias, lengths, c, clears=False, epilogue=epilogue, out=out, gaps=gaps
    )
