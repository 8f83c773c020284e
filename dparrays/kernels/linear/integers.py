"""The kernels of `integer_matmul`, whose problem is (a, b, y)."""

from __future__ import annotations

from ... import language as lang
from ...language import Array, NdItem, typed
from ...layout import Tensor
from ...planning.plan import Plan
from ...planning.selector import Implementation
from ..blocks.copy import packed_result
from ..blocks.gemm.cpu.integers import plan_integer_matmul
from ..blocks.loops import Values, iterate


@lang.unrolled
def _store_dot(a: Array, b: Array, y: Array, index: int) -> None:
    batch, row, column = lang.unravel(index, y.shape)

    def add(total: Values, k: int) -> Values:
        left, right = (typed.load_typed(at, 1) for at in (a.at(batch, row, k), b.at(batch, k, column)))
        return (total[0] + typed.cast(left, "int32") * typed.cast(right, "int32"),)

    typed.store_typed(y.at(batch, row, column), *iterate(0, a.shape[2], (typed.cast(0, "int32"),), add))


@lang.kernel
def integer_dots(item: NdItem, a: Array, b: Array, y: Array) -> None:
    for index in range(item.get_global_id(0), y.size, item.get_global_range(0)):
        _store_dot(a, b, y, index)


def _plan_reference(problem: tuple[Tensor, ...], plan: Plan) -> None:
    a, b, y = (tensor.array() for tensor in problem)
    plan.launch_items(integer_dots, y.size, a, b, sizes=y)


def _plan_tiles(problem: tuple[Tensor, ...], plan: Plan) -> None:
    a, b, y = problem
    with packed_result(plan, y) as dense:
        plan_integer_matmul(plan, a, b, dense)


IMPLEMENTATIONS = (
    Implementation("cpu_tiles", "cpu", _plan_tiles),
    Implementation("reference", "reference", _plan_reference),
)
