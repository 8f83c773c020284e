"""Convolution, transposed or not, as its formula: one work item for each result."""

from __future__ import annotations

import functools

from ... import language as lang
from ...language import Kernel, NdItem
from ...layout import Shape
from ...planning.plan import Plan
from ...problems import Convolution
from ..blocks.epilogue import Epilogue, Output, output
from ..blocks.padding import PlainSum, plain_writer, plan_plain_sum


@functools.lru_cache(256)
def _kernel(epilogue: Epilogue) -> Kernel:
    write_plainly = plain_writer(epilogue)

    @lang.kernel
    def convolve(item: NdItem, plain: PlainSum, out: Output, shape: Shape) -> None:
        write_plainly(plain, out, (0, 0, 0, 0, 0), shape, item.get_global_id(0), item.get_global_range(0))

    return convolve


def plan_reference(problem: Convolution, plan: Plan) -> None:
    convolve = _kernel(Epilogue(problem.activation.function, problem.residual is not None))
    out = output(problem.y, problem.residual, problem.activation.parameters)
    plan.launch_items(convolve, problem.y.size, plan_plain_sum(plan, problem), out, sizes=problem.y.shape)
