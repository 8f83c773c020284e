"""Any transform as tables of terms, which a kernel follows when it was compiled for another one.

A layer's kernel has the transforms for large images unrolled. Small images want smaller ones, or none, and
get them from here, so that a new size compiles nothing. Their time goes into fetching weights anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....language import Pointer, Vec, branch, device_func, splat, unrolled
from ....planning.plan import Plan
from ...blocks.gemm.cpu.kernel import Row, added, store_row
from ...blocks.gemm.cpu.packing import Term, Terms, plan_terms, row_combiner
from ...blocks.work import Address
from .choice import Choice
from .transforms import Transforms

if TYPE_CHECKING:
    from numpy.typing import NDArray

Matrices = Sequence["NDArray[np.float64]"]  # (result, value) for each axis


class Table(NamedTuple):
    unrolled: int  # which of the kernel's own transforms serves, if there are no results
    results: int
    terms: Terms
    targets: Address  # where each result goes


@functools.lru_cache(64)
def _sums(matrices: tuple[tuple[tuple[float, ...], ...], ...]) -> list[list[Term]]:
    whole = functools.reduce(np.kron, map(np.array, matrices))
    return [[Term(int(i), row[i]) for i in np.flatnonzero(row)] for row in whole]


def plan_table(
    plan: Plan, matrices: Matrices, sources: Sequence[int], targets: Sequence[int], choice: Choice
) -> Table:
    """`sources` and `targets` are the strides of a tile's values and of its results."""
    if choice.transforms in choice.unrolled:
        index, nothing = choice.unrolled.index(choice.transforms), plan.table([0])
        return Table(index, results=0, terms=plan_terms(plan, [[Term(0)]], np.zeros(1)), targets=nothing)
    results, values = np.array([matrix.shape for matrix in matrices]).T
    source, target = (
        np.dot(strides, np.indices(shape).reshape(len(shape), -1))
        for strides, shape in ((sources, values), (targets, results))
    )
    sums = _sums(tuple(tuple(map(tuple, matrix)) for matrix in matrices))
    return Table(0, results=len(sums), terms=plan_terms(plan, sums, source), targets=plan.table(target))


def chosen(table: Table, kinds: Sequence[Transforms], apply: Callable[[Transforms], Any]) -> Any:
    """`apply(transforms)` for those that serve. There are two at most."""
    first, *other = (functools.partial(apply, transforms) for transforms in kinds)
    return branch(table.unrolled == 0, first, *other) if other else first()


def table_follower(vectors: int, lanes: int, adds_bias: bool = False) -> Callable[..., Vec]:
    """`follow(source, target, table, bias)` transforms rows of so many vectors, and returns their total."""
    combine = row_combiner(vectors, lanes)

    @unrolled
    def finish(row: Row, target: Pointer, bias: Pointer, total: Vec) -> Vec:
        store_row(target, added(row, bias) if adds_bias else row)
        return sum(row, total)

    @device_func
    def follow(source: Pointer, target: Pointer, table: Table, bias: Pointer) -> Vec:
        total = splat(0.0, lanes)
        for index in range(table.results):
            total = finish(combine(source, table.terms, index), target + table.targets[index], bias, total)
        return total

    return follow
