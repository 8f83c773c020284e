"""Takes a batch a few samples at a time on a CPU, so that the copies which a kernel needs stay small."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...planning.plan import Plan
from ...problems import Convolution

_COPY_BYTES = 16 << 20


def plan_in_batches(
    planner: Callable[[Convolution, Plan], None], conv: Convolution, plan: Plan, copied: int
) -> None:
    """The planner copies so many reals for each sample."""
    batch, sample_bytes = conv.x.shape[0], copied * plan.real_bytes
    parts = [conv]
    if plan.device.kind != "gpu" and batch * sample_bytes > _COPY_BYTES and conv.y.size:
        size = max(_COPY_BYTES // sample_bytes, 1)
        parts = [_samples(conv, first, min(first + size, batch)) for first in range(0, batch, size)]
    for part in parts:
        with plan.passing_scratch():
            planner(part, plan)


def _samples(conv: Convolution, start: int, stop: int) -> Convolution:
    residual = conv.residual and conv.residual.cut(0, start, stop)
    return replace(conv, x=conv.x.cut(0, start, stop), y=conv.y.cut(0, start, stop), residual=residual)
