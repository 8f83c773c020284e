"""Whole reductions of an image: the sum of each channel, and the mean of each line."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang import unrolled
from ....layout import Tensor
from ....plan import Plan
from ..copy import image_order, packed, packed_result
from . import Pass, Total, Values, cpu, gpu, serial
from .lines import Lines
from .sums import PLAIN_AND_COARSE, coarse, quotients

PLANNERS = {"cpu": cpu.plan_stages, "gpu": gpu.plan_stages, "reference": serial.plan_stages}


class _Input(NamedTuple):
    x: Any


class _Output(NamedTuple):
    quotients: Any
    divisor: float


@unrolled
def _record(output: _Output, which: int, sums: Values) -> None:
    (output.quotients[which],) = quotients(sums, True, output.divisor)


_ADDING = Pass(
    of_group=unrolled(lambda _output, _group: ()),
    terms=unrolled(lambda _output, _known, _channel: ()),
    term_count=0,
    apply=lambda elements, _terms, _output: (elements.x, coarse(elements.x)),
    reduction=PLAIN_AND_COARSE,
)


def plan_channel_sums(plan: Plan, family: str, image: Tensor, sums: Tensor, divisor: float = 1.0) -> None:
    """`sums[c]` over the batch and the pixels, or `sums[n, c]` over the pixels, each over `divisor`."""
    if not sums.size:
        return
    lines, x = Lines.of(plan, image, groups=image.shape[1]), packed(plan, image, image_order(image))
    stages = _ADDING, Total(PLAIN_AND_COARSE, _record, by_channel=len(sums.shape) == 1)
    with packed_result(plan, sums) as dense:
        PLANNERS[family if image.size else "reference"](
            plan, stages, _Input(x), _Output(dense, divisor), lines
        )
