"""Cuts rows that are too few or too long into pieces, by rewriting their formula as several.

The first formula leaves each piece's part of the first level's reductions. The second combines the parts.
What is left of the formula then takes their totals as operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ....layout import Tensor
from ....planning.plan import Plan
from ....scalars.formulas import Formula, Step, restricted, results_of
from .elements import axes_of_steps
from .nest import Fused
from .tiling import Passes, Tiling, passes_of

_EXTREMES = {"argmax": "maximum", "argmin": "minimum", "exp_sum": "maximum"}


def _part(problem: Fused, steps: Formula, added: Sequence[Tensor], stores: Mapping[int, Tensor]) -> Fused:
    """What it takes to store these steps, which may read `added` operands."""
    given, depths = [*problem.operands, *added], (*problem.depths, *[0] * len(added)) * bool(problem.depths)
    formula, inputs = restricted(steps, list(stores))
    operands, depths = [given[i] for i in inputs], tuple(depths[i] for i in inputs if depths)
    return replace(problem, formula=formula, operands=operands, results=[*stores.values()], depths=depths)


def _stores(problem: Fused, results: Sequence[int]) -> dict[int, Tensor]:
    targets = dict(zip(results_of(problem.formula), problem.results, strict=True))
    return {at: targets[at] for at in results}


def _as_values(formula: Formula) -> list[Step]:
    """Its results become plain steps, which a part may store or not."""
    return [step._replace(name="identity") if step.name == "result" else step for step in formula]


def _with_row(problem: Fused, x: Tensor, length: int, stride: int = 0) -> Tensor:
    """With one axis in place of the row's."""
    start, stop = problem.row.start, problem.row.stop
    shape, strides = ((*n[:start], new, *n[stop:]) for n, new in ((x.shape, length), (x.strides, stride)))
    return x.view(shape, strides)


def in_pieces(problem: Fused, pieces: int, strides: Sequence[int] = ()) -> Fused:
    """With a first axis for them, along which only the first results move."""
    views = zip(problem.tensors, [*strides, *[0] * len(problem.tensors)], strict=False)
    return problem.viewing(x.view((pieces, *x.shape), (stride, *x.strides)) for x, stride in views)


def without_rows(problem: Fused, passes: Passes) -> Iterator[Fused]:
    """For a formula that reduces none."""
    steps, loops = tuple(_as_values(problem.formula)), problem.loops._replace(row=0)
    if passes.others:
        part = _part(problem, steps, [], _stores(problem, passes.others))
        yield part.viewing((_with_row(problem, x, 1) for x in part.tensors), loops=loops)
    if passes.varying:
        yield replace(_part(problem, steps, [], _stores(problem, passes.varying)), loops=loops)


def staged(plan: Plan, problem: Fused, tiling: Tiling) -> list[Fused]:
    """The first is ready to launch, and the others have to be planned."""
    passes, axes, pieces = passes_of(tiling.form), axes_of_steps(tiling.form), tiling.pieces
    steps, grid, row, rank = _as_values(problem.formula), problem.grid, problem.row, len(problem.shape)
    combining, is_last = list(steps), len(passes.folds) == 1

    def scratch(at: int, pieces: int) -> Tensor:
        """For a step that lacks the row, whose last axis counts the pieces instead."""
        has = [axis in grid or axis - rank in axes[at] for axis in range(rank)]
        shape = [pieces if a == row[-1] else n if has[a] else 1 for a, n in enumerate(problem.shape)]
        order = [*range(row.stop, rank), *((*grid, *row) if tiling.along else (*row, *grid))]
        x = plan.scratch(shape, None if steps[at].dtype == "real" else steps[at].dtype, order)
        return x.view(problem.shape, [s if has[a] or a == row[-1] else 0 for a, s in enumerate(x.strides)])

    partials: dict[int, Tensor] = {}
    for at in passes.folds[0]:
        fold, fields = steps[at].detail, [at]
        if fold.kind in _EXTREMES:  # a piece leaves its extreme beside the position or the sum
            value = steps[at].operands[0]
            steps.append(
                Step("reduce", steps[value].dtype, (value,), fold._replace(kind=_EXTREMES[fold.kind]))
            )
            axes.append(axes[at])
            fields.insert(0, len(steps) - 1)
        for field in fields:
            combining.append(Step("input", steps[field].dtype, (), len(problem.operands) + len(partials)))
            partials[field] = scratch(field, pieces)
        inputs = tuple(range(len(combining) - len(fields), len(combining)))
        combining[at] = steps[at]._replace(operands=inputs, detail=fold._replace(short=()))

    def lacking_the_row(x: Tensor) -> Tensor:
        return x.view(x.shape, [0 if axis in row else stride for axis, stride in enumerate(x.strides)])

    stores = {at: lacking_the_row(x) for at, x in partials.items()}
    first = _part(problem, tuple(steps), [], stores | _stores(problem, passes.varying if is_last else ()))
    totals = {at: lacking_the_row(scratch(at, 1)) for at in (() if is_last else passes.folds[0])}
    second = _part(problem, tuple(combining), [*partials.values()], totals or _stores(problem, passes.others))
    views = (_with_row(problem, x, pieces, x.strides[row[-1]]) for x in second.tensors)
    parts = [in_pieces(first, pieces, [x.strides[row[-1]] for x in partials.values()])]
    parts.append(second.viewing(views, loops=problem.loops._replace(row=1)))
    if is_last:
        return parts
    for i, at in enumerate(totals, len(problem.operands)):
        steps[at] = Step("input", steps[at].dtype, (), i)
    return [
        *parts,
        _part(problem, tuple(steps), [*totals.values()], _stores(problem, results_of(problem.formula))),
    ]
