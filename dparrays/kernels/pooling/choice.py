"""The list of kernels that all poolings have, and the geometry by which one is chosen."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...layout import Space, Tensor
from ...planning.plan import DeviceInfo, Plan
from ...planning.selector import Implementation
from ...problems import MaxPooling, Pooling, Windows
from ..blocks.stencil import Stencil, cpu, gpu

Planner = Callable[[Stencil, Plan], None]
PIXELS = range(2, 5)


def numbering(x: Tensor, windows: Windows, winners: Tensor | None) -> Space:
    """The sizes by which cells are numbered. For bytes, they tell a window's cells apart modulo 256."""
    if not winners or winners.dtype != "uint8":
        return Space(*x.shape[2:])
    (depth, height, width), (_, high, wide) = x.shape[2:], windows
    height += (high.reach - height) % 256 if depth > 1 else 0
    return Space(depth, height, width + (wide.reach - width) % 256)


class Geometry(NamedTuple):
    """Of the windows that lead from x to y. Pooling `gathers`, and unpooling does not."""

    x: Tensor
    y: Tensor
    windows: Windows
    padding: Space
    gathers: bool

    @classmethod
    def of(cls, problem: Pooling | MaxPooling) -> Geometry:
        gathers = isinstance(problem, MaxPooling) or problem.gathers
        return cls(problem.x, problem.y, problem.windows, problem.padding, gathers)

    def adjoint(self) -> Geometry:
        d, h, w = (window.adjoint() for window in self.windows)
        padding = (window.reach - 1 - cells for window, cells in zip((d, h, w), self.padding, strict=True))
        return Geometry(self.y, self.x, (d, h, w), Space(*padding), not self.gathers)


def _refuse_partial(geometry: Geometry) -> str | None:
    one, image, windows, padding, _ = geometry.adjoint() if geometry.gathers else geometry
    for size, window, before in zip(image.shape[2:], windows, padding, strict=True):
        if one.shape[2:] != (1, 1, 1) or window.dilation > 1 or before < 0 or before + size > window.size:
            return "it is for one window that covers the whole image"
    return None


def implementations(
    geometry_of: Callable[[Any], Geometry],
    plan_whole: Callable[[str, Any, Plan], None],
    plan_stencils: Callable[[Planner, Any, Plan], None],
    plan_reference: Callable[[Any, Plan], None],
    refuse_all: Callable[[Any], str | None] = lambda _: None,
) -> list[Implementation]:
    """`plan_whole` gets a family, and serves every size. `plan_stencils` gets what plans a stencil."""

    def tuned(
        name: str, plan: Callable[[Any, Plan], None], refuse: Callable[[Geometry], Any]
    ) -> Implementation:
        def refusal(problem: Any, _device: DeviceInfo) -> str | None:
            return refuse_all(problem) or refuse(geometry_of(problem))

        return Implementation(name, name[:3], plan, refusal)

    return [
        tuned("cpu_global", partial(plan_whole, "cpu"), _refuse_partial),
        tuned("gpu_global", partial(plan_whole, "gpu"), _refuse_partial),
        tuned("cpu_rows", partial(plan_stencils, cpu.plan_rows), lambda g: cpu.refuse_rows(g.y, g.windows)),
        tuned("cpu_channels", partial(plan_stencils, cpu.plan_channels), lambda _: None),
        tuned(
            "gpu_columns",
            partial(plan_stencils, gpu.plan_columns),
            lambda g: gpu.refuse(g.windows, g.padding),
        ),
        Implementation("reference", "reference", plan_reference),
    ]
