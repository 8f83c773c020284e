"""The kernels of `resize` and its gradient: PyTorch's source positions and weights, as tables of taps."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..language import Vec
from ..layout import Space
from ..planning.plan import Plan
from ..planning.selector import by_family
from ..problems import Resize, Window
from .blocks.loops import Values
from .blocks.resample import Taps, plan_resampling
from .blocks.stencil import Stencil, cpu, summing

if TYPE_CHECKING:
    from numpy.typing import NDArray

MODES = ("nearest", "nearest-exact", "linear", "cubic")
_SHARPNESS = -0.75  # the `a` of Keys's cubic convolution
_EXACT_IN_FLOAT32 = 1 << 23


def _nearest(problem: Resize, inputs: int, outputs: int, ratio: float) -> Taps:
    """PyTorch rounds the products to float32, which decides those that lie on the edge of a cell."""
    if problem.mode == "nearest" and len(problem.scales) == 2 and outputs in (inputs, 2 * inputs):
        ratio = inputs / outputs  # as in PyTorch for small images, or with channels last
    real: Any = np.float32 if max(inputs, outputs) <= _EXACT_IN_FLOAT32 else np.float64
    positions = np.arange(outputs) + 0.5 * (problem.mode == "nearest-exact")
    return Taps.picking(np.minimum(np.floor(positions.astype(real) * real(ratio)), inputs - 1))


def _cubic_weights(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    near = 1 + distance**2 * ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3))
    return np.where(distance <= 1, near, _SHARPNESS * (distance - 1) * (distance - 2) ** 2)


def _taps(problem: Resize, inputs: int, outputs: int, scale: float | None) -> Taps:
    ratio, cubic = 1 / scale if scale else inputs / outputs, problem.mode == "cubic"
    if problem.mode.startswith("nearest"):
        return _nearest(problem, inputs, outputs, ratio)
    if inputs == outputs and (not cubic or ratio == 1 or problem.align_corners):
        return Taps.picking(np.arange(outputs))
    if problem.align_corners:
        positions = np.arange(outputs) * ((inputs - 1) / max(outputs - 1, 1))
    else:
        positions = (np.arange(outputs) + 0.5) * ratio - 0.5
    positions = (positions if cubic else np.maximum(positions, 0))[:, None]
    cells = np.floor(positions) + (np.arange(-1, 3) if cubic else np.arange(2))
    distance = np.abs(positions - cells)
    weights = _cubic_weights(distance) if cubic else 1 - distance
    return Taps(cells.clip(0, inputs - 1).astype(np.int64), weights, None if problem.align_corners else scale)


def _add(state: Values, values: Values, _weight: None) -> Vec:
    return state[0] + values[0]


def _window_sums(problem: Resize, taps: list[Taps]) -> Stencil | None:
    """The gradient of repeating each cell is a sum over windows, which needs no table."""
    factors = [
        outputs // inputs for inputs, outputs in zip(problem.x.shape[2:], problem.y.shape[2:], strict=True)
    ]
    if not all(map(Taps.repeats, taps, factors)) or problem.y.size != problem.x.size * math.prod(factors):
        return None
    d, h, w = (Window(factor, down_stride=factor) for factor in factors)
    combiner = summing((d, h, w), _add)
    return Stencil((problem.y,), problem.x, (d, h, w), Space(*(factor - 1 for factor in factors)), combiner)


def _plan(family: str, problem: Resize, plan: Plan) -> None:
    x, y, scales = problem.x, problem.y, (None, None, *problem.scales)[-3:]
    if not y.size:
        return
    taps = [_taps(problem, *axis) for axis in zip(x.shape[2:], y.shape[2:], scales, strict=True)]
    if problem.backward and family == "cpu" and (sums := _window_sums(problem, taps)):
        (cpu.plan_channels if cpu.refuse_rows(x, sums.windows) else cpu.plan_rows)(sums, plan)
        return
    source, target = (y, x) if problem.backward else (x, y)
    plan_resampling(family, plan, source, target, taps, transposed=problem.backward)


IMPLEMENTATIONS = by_family(_plan, cpu="cpu_rows", gpu="gpu_vectors")
