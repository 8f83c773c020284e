"""Any transform as tables of terms, which a kernel follows when it was compiled for another one.

A layer's kernel has the transforms for large images unrolled. Small images want smaller ones, or none, and
get them from here, so that a new size compiles nothing. Their time goes into fetching weights anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .... import language as lang
from ....language import Pointer, Vec
from ....planning.plan import Plan
from ...blocks.gemm.cpu.kernel import Row, added, store_row
from ...blocks.gemm.cpu.packing import ListedTerms, Term, Terms, list_terms, plan_terms, row_combiner
from ...blocks.gemm.cpu.schedule import Span
from ...blocks.work import Address
from .choice import Choice
from .transforms import Transform, Transforms

if TYPE_CHECKING:
    from numpy.typing import NDArray

Matrix = Callable[[Transform], "NDArray[np.float64]"]  # as (result, value)


class Table(NamedTuple):
    unrolled: int  # which of the kernel's own transforms serves, if there are no results
    results: int
    terms: Terms
    targets: Address  # where each result goes


@functools.lru_cache(64)
def _listed(matrix: Matrix, transforms: Transforms) -> tuple[ListedTerms, NDArray[Any], NDArray[Any]]:
    """The terms of each result, and as (axis, number) the cells of a tile's values and of its results."""
    matrices = list(map(matrix, transforms))
    whole = np.kron(np.kron(*matrices[:2]), matrices[2])
    shapes = np.array([each.shape for each in matrices]).T
    results, values = (np.indices(shape).reshape(3, -1) for shape in shapes)
    return list_terms([[Term(int(i), row[i]) for i in np.flatnonzero(row)] for row in whole]), values, results


def plan_table(
    plan: Plan, matrix: Matrix, sources: Sequence[int], targets: Sequence[int], choice: Choice
) -> Table:
    """`sources` and `targets` are the strides of a tile's values and of its results."""
    if (transforms := choice.transforms) in choice.unrolled:
        nothing = plan.table([])
        terms = Terms(plan.records([], Span(0, 0)), nothing, plan.table([], plan.real))
        return Table(choice.unrolled.index(transforms), results=0, terms=terms, targets=nothing)
    listed, values, results = _listed(matrix, transforms)
    terms = plan_terms(plan, listed, np.dot(sources, values))
    return Table(0, results=results.shape[1], terms=terms, targets=plan.table(np.dot(targets, results)))


def chosen(table: Table, kinds: Sequence[Transforms], apply: Callable[[Transforms], Any]) -> Any:
    """`apply(transforms)` for those that serve. There are two at most."""
    first, *other = (functools.partial(apply, transforms) for transforms in kinds)
    return lang.branch(table.unrolled == 0, first, *other) if other else first()


def table_follower(vectors: int, lanes: int, adds_bias: bool = False) -> Callable[..., Vec]:
    """`follow(source, target, table, bias)` transforms rows of so many vectors, and returns their total."""
    combine = row_combiner(vectors, lanes)

    @lang.unrolled
    def finish(row: Row, target: Pointer, bias: Pointer, total: Vec) -> Vec:
        store_row(target, added(row, bias) if adds_bias else row)
        return sum(row, total)

    @lang.device_func
    def follow(source: Pointer, target: Pointer, table: Table, bias: Pointer) -> Vec:
        total = lang.splat(0.0, lanes)
        for index in range(table.results):
            total = finish(combine(source, table.terms, index), target + table.targets[index], bias, total)
        return total

    return follow
