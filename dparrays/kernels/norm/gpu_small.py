"""Group norm of small arrays on a GPU, where launches cost more than the work.

It is one launch without scratch memory, over any strides. A work-group runs the stages for one group:

    each item sums a share of the deviations; the items combine their sums; each normalizes its share

That is about 7 operations for each element. x is read twice, the second time from cache, and y written once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ... import language as lang
from ...language import Divisor, Kernel, NdItem, Pointer, Vec
from ...layout import Shape
from ...planning.plan import SCRATCH, DeviceInfo, Plan
from ...problems import GroupNorm
from ..blocks.copy import parameter
from ..blocks.epilogue import Epilogue, Output, apart, finisher, output
from ..blocks.reduce import Values, across_items, shared_reals, start
from ..blocks.reduce.moments import Moments, Standardizer, pivot_of, range_for, samples_among

_MOST_ELEMENTS, _LARGEST_GROUP = 1 << 19, 1 << 13


class _Sizes(NamedTuple):
    count: int  # type: ignore[assignment]  # of a group's values
    samples: Shape
    eps: Any
    shape: tuple[Divisor, ...]
    x_strides: Shape
    y_strides: Shape
    residual_strides: Shape


def refuse(problem: GroupNorm, _device: DeviceInfo) -> str | None:
    if problem.given or problem.moments.buffer != SCRATCH:
        return "it neither takes nor returns statistics"
    if problem.across_batch:
        return "its groups lie within a sample"
    if problem.lengths or problem.out_scale != 1:
        return "it takes neither lengths nor out_scale"
    if problem.x.size > min(_MOST_ELEMENTS, _LARGEST_GROUP * problem.count.size):
        return f"it is for at most {_MOST_ELEMENTS} values, in groups of at most {_LARGEST_GROUP}"
    return None


@lang.unrolled
def _value(x: Pointer, index: int, s: _Sizes) -> Vec:
    return x[lang.offset(lang.unravel(index, s.shape), s.x_strides)]  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _kernel(items: int, real_bytes: int, moments: Moments, epilogue: Epilogue) -> Kernel:
    reduction, finish = moments.reduction, finisher(epilogue)
    shared_bytes = shared_reals(len(reduction.identity), items) * real_bytes

    @lang.unrolled
    def choose_pivot(x: Pointer, first: int, s: _Sizes) -> Vec:
        return pivot_of([_value(x, first + sample, s) for sample in s.samples])

    @lang.unrolled
    def include(sums: Values, value: Vec, pivot: Vec) -> Values:
        return reduction.include(sums, moments.deviations(value, pivot))

    @lang.unrolled
    def conclude(sums: Values, pivot: Vec, s: _Sizes) -> Standardizer:
        return moments.statistics(sums, s.count, pivot).standardizer(s.eps)

    @lang.unrolled
    def normalize(
        x: Pointer, weight: Pointer, bias: Pointer, out: Output, at: Shape, by: Standardizer, s: _Sizes
    ) -> None:
        cell = apart(out, lang.offset(at, s.y_strides), lang.offset(at, s.residual_strides))
        finish(lang.fma(by.z(x[lang.offset(at, s.x_strides)]), weight[at[1]], bias[at[1]]), cell)

    @lang.kernel
    def group_norm_small(
        item: NdItem, x: Pointer, weight: Pointer, bias: Pointer, out: Output, s: _Sizes
    ) -> None:
        member, first = item.get_local_id(0), item.get_group().get_group_id(0) * s.count
        pivot, sums = choose_pivot(x, first, s), start(reduction)
        for index in range(first + member, first + s.count, items):
            sums = include(sums, _value(x, index, s), pivot)
        sums = across_items(reduction, sums, member, items, lang.local_memory(shared_bytes))
        standardizer = conclude(sums, pivot, s)
        for index in range(first + member, first + s.count, items):
            normalize(x, weight, bias, out, lang.unravel(index, s.shape), standardizer, s)

    return group_norm_small


def plan_forward(problem: GroupNorm, plan: Plan) -> None:
    assert problem.y is not None
    x, y, groups, activation = problem.x, problem.y, problem.count.size, problem.activation
    weight, bias = parameter(plan, problem.weight, x.shape[1], 1.0), parameter(plan, problem.bias, x.shape[1])
    strides = x.strides, y.strides, (problem.residual or y).strides
    sizes = _Sizes(
        x.size // groups,
        samples_among(x.size // groups),
        float(problem.eps),
        tuple(map(lang.divisor, x.shape)),
        *strides,
    )
    epilogue = Epilogue(activation.function, problem.residual is not None)
    out = output(y, problem.residual, activation.parameters)
    with range_for(plan, x, problem.eps):
        normalize = _kernel(plan.group_size, plan.real_bytes, Moments.of(x, plan.real), epilogue)
        plan.launch_groups(normalize, groups, x, weight, bias, out, sizes=sizes)
