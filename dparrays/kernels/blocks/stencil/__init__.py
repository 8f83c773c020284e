"""Stencils over each channel on its own: depthwise convolution, pooling and unpooling.

    y[q] = epilogue(result(include(prepare(x[j]), weight[k]) over the taps k that join an input j to q))

`problems.Window` says which taps those are. An operation gives a `Combiner`: those three functions, and what
lies beyond the image's border. The kernels gather, and write each result once.

    tiles      a few neighbouring results in registers, which share their inputs
    cpu*, gpu  each device's tiles, how it reads at the border, and its loop over the tiles
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Vec
from ....layout import Space, Tensor
from ....problems import Convolution, Windows
from ..epilogue import PLAIN, Epilogue
from ..loops import Values
from ..reduce.sums import add

_LONGEST_PLAIN_SUM = 512  # taps, before float32 drifts


class Place(NamedTuple):
    """Where a vector lies in its channel."""

    d: int
    h: int
    w: int  # of the first lane
    lanes: int
    step: int  # from one lane to the next along w; zero if they are channels

    def steps(self, scale: int = 1) -> Vec:
        """How far each lane is from the first."""
        return lang.join(
            [lang.splat(float(lane * self.step * scale)) for lane in range(self.lanes if self.step else 1)]
        )


def unchanged(values: Values, _place: Place, _context: Any) -> Values:
    return values


class Combiner(NamedTuple):
    """Its state is a tuple of vectors. The last argument of three functions is the stencil's `context`."""

    border: tuple[float, ...]  # the prepared input outside the image, which leaves a state as it is
    start: Callable[[Vec, Place, Any], Values]  # from the bias, or from zeros
    include: Callable[[Values, Values, Any], Values]  # a prepared input, and its tap's weight or None
    result: Callable[[Values, Place, Any], Vec] = lambda state, _place, _context: state[0]
    prepare: Callable[[Values, Place, Any], Values] = unchanged  # once for all the taps that share an input
    settle: Callable[[Values], Values] | None = None  # called every few dozen taps
    second: Callable[[Values, Place, Any], Vec] | None = None  # a further result, stored as the `residual`

    @property
    def has_zero_border(self) -> bool:
        return self.prepare is unchanged and not any(self.border)


def summing(windows: Windows, term: Callable[[Values, Values, Any], Vec] | None = None) -> Combiner:
    """`term` gives the grown total, which comes first in a state; by default, plus input times weight."""
    return _summing(term, compensated=math.prod(window.phase_size for window in windows) > _LONGEST_PLAIN_SUM)


@functools.lru_cache(256)
def _summing(term: Callable[[Values, Values, Any], Vec] | None, compensated: bool) -> Combiner:
    def include(state: Values, values: Values, weight: Vec) -> Values:
        return (term(state, values, weight) if term else lang.fma(values[0], weight, state[0]), *state[1:])

    if not compensated:
        return Combiner((0.0,), lambda bias, _place, _context: (bias,), include)
    return Combiner(  # the state goes on with the compensated sum of the runs before
        border=(0.0,),
        start=lambda bias, _place, _context: (bias, *(lang.splat(0.0, bias.lanes),) * 2),
        include=include,
        result=lambda state, _place, _context: state[0] + state[1],
        settle=lambda state: (
            lang.splat(0.0, state[0].lanes),
            *add((state[1], state[2]), state[0]),
            *state[3:],
        ),
    )


class Arithmetic(NamedTuple):
    """What a kernel compiles in, besides its tile."""

    combiner: Combiner
    epilogue: Epilogue
    weighted: bool


class Stencil(NamedTuple):
    inputs: tuple[Tensor, ...]  # of one shape
    y: Tensor
    windows: Windows
    padding: Space
    combiner: Combiner
    context: Any = ()  # run-time values for the combiner
    weight: Tensor | None = None  # (channel, d, h, w)
    bias: Tensor | None = None  # only with a weight
    residual: Tensor | None = None
    epilogue: Epilogue = PLAIN
    scalars: tuple[float, ...] = ()  # of the epilogue

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.combiner, self.epilogue, self.weight is not None)

    def as_convolution(self) -> Convolution:
        """Of one with a weight, but without its activation."""
        assert self.weight
        weight = self.weight.pick([0, None, None, 1, 2, 3])
        return Convolution(
            self.inputs[0], weight, self.y, self.windows, self.padding, self.bias, self.residual
        )
