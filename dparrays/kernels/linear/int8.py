"""Products with an int8 weight, and the conversions between such a weight and floats.

The weight is never packed. Thin products and the CPU's GEMM read it where it lies. For other products it is
widened into scratch memory, on every call.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ... import language as lang
from ...language import Array, NdItem, Vec
from ...layout import Tensor
from ...planning.plan import DeviceInfo, Plan
from ...planning.selector import Implementation, by_family, plan_part
from ...problems import INT8_BLOCK, Linear, has_blocks_of_inputs
from ...scalars.formulas import Step
from ..blocks.fused import Fused, plan_fused
from ..blocks.gemm.thin import plan_thin
from ..blocks.gemm.thin.gpu import suits_tensor_cores
from ..blocks.loops import iterate
from . import IMPLEMENTATIONS as FOR_FLOATS
from . import cpu, forms, gpu

_FEW_BESIDE_INT16 = 4  # rows: with more, the GEMM's int16 products win back its transposing of the weight
_NARROW = 64  # outputs, which do not pay for rounding x to int16
_PRODUCT = (
    Step("input", detail=0),
    Step("input", detail=1),
    Step("mul", operands=(0, 1)),
    Step("result", operands=(2,)),
)


class Conversion(NamedTuple):
    """Matrices, whose blocks lie along the rows."""

    floats: Tensor
    values: Tensor
    scales: Tensor


@lang.unrolled
def _round_block(floats: Array, values: Array, scales: Array, row: int, block: int, least: Vec) -> None:
    first = block * INT8_BLOCK
    stop = lang.minimum(first + INT8_BLOCK, floats.shape[1])
    (largest,) = iterate(
        first,
        stop,
        (lang.splat(0.0),),
        lambda so_far, k: (lang.maximum(so_far[0], lang.fabs(floats.at(row, k)[0])),),
    )
    scale = lang.maximum(largest / 127.0, least)
    lang.store(scales.at(row, block), lang.where(largest > 0.0, scale, 0.0))
    lang.repeat(first, stop, lambda k: lang.store(values.at(row, k), floats.at(row, k)[0] / scale))


@lang.kernel
def round_blocks(item: NdItem, floats: Array, values: Array, scales: Array, least: Vec) -> None:
    for index in range(item.get_global_id(0), scales.size, item.get_global_range(0)):
        row, block = lang.unravel(index, scales.shape)
        _round_block(floats, values, scales, row, block, least)


def _plan_rounding(problem: Conversion, plan: Plan) -> None:
    """It runs once for each weight, so one plain kernel will do. No scale is subnormal."""
    arrays = (tensor.array() for tensor in problem)
    plan.launch_items(round_blocks, problem.scales.size, *arrays, sizes=float(np.finfo(plan.real).tiny))


def _plan_widening(family: str, problem: Conversion, plan: Plan) -> None:
    whole, rest = divmod(problem.values.shape[1], INT8_BLOCK)
    for first, count, size in (0, whole, INT8_BLOCK), (whole, 1, rest):
        if count * size * problem.values.size:
            start, scales = first * INT8_BLOCK, problem.scales.cut(1, first, first + count)
            floats, values = (x.cut(1, start, start + count * size).split(1, count) for x in problem[:2])
            spread = scales.view(values.shape, (*scales.strides, 0))
            plan_fused(plan, family, Fused(_PRODUCT, (), [values, spread], [floats]))


def _plan_widened(family: str, problem: Linear, plan: Plan) -> None:
    assert problem.scales
    axes = [1, 2] if has_blocks_of_inputs(problem.weight, problem.scales) else [2, 1]
    weight = plan.scratch(problem.weight.shape, problem.weight_type, [0, *axes])
    _plan_widening(
        family, Conversion(*(x.pick(axes) for x in (weight, problem.weight, problem.scales))), plan
    )
    family = family if problem.x.size else "reference"
    plan_part(FOR_FLOATS, replace(problem, weight=weight, is_frozen=False, scales=None), plan, family)


def _plan_thin(family: str, problem: Linear, plan: Plan) -> None:
    plan_thin(plan, family, problem.x, problem.weight, forms.target_of(problem), problem.scales)


def _refuse_cpu_thin(problem: Linear, device: DeviceInfo) -> str | None:
    if problem.paired:
        return "it takes no pairs"
    assert problem.scales
    x, weight = problem.x, problem.weight
    has_int16 = device.has_quick_pairs and x.dtype != "float64" and problem.precision != "direct"
    widens_quickly = not (has_blocks_of_inputs(weight, problem.scales) and x.shape[2] % 4)
    most = _FEW_BESIDE_INT16 if has_int16 and widens_quickly and weight.shape[1] > _NARROW else forms.FEW
    return f"it takes up to {most} rows" if x.shape[1] > most else None


def _refuse_cpu_tiles(problem: Linear, device: DeviceInfo) -> str | None:
    if problem.y.shape[2] <= forms.FEW:
        return "so few outputs make a thin product of the widened weight"
    return cpu.refuse_int8(problem, device)


def _refuse_gpu_thin(problem: Linear, device: DeviceInfo) -> str | None:
    if problem.paired and problem.x.shape[2] > gpu.DEEPEST_PAIRS:
        return "it takes pairs only for short sums"
    if problem.x.shape[1] <= forms.FEW or suits_tensor_cores(problem.x, problem.weight, device):
        return None
    return f"it takes up to {forms.FEW} rows, or {2 * forms.FEW} on tensor cores"


def _refuse_hopper(problem: Linear, device: DeviceInfo) -> str | None:
    assert problem.scales
    if not has_blocks_of_inputs(problem.weight, problem.scales) or not problem.weight.has_vectors(2, 8):
        return "it widens runs of 8 inputs"
    if problem.weight_type != problem.x.dtype or problem.scales.dtype != "float32":
        return "x has another type than the weight"
    return gpu.refuse_hopper(problem, device)


def _plan_hopper(problem: Linear, plan: Plan) -> None:
    """Float32 becomes TF32, as it becomes int16 on a CPU: the weight's own error is far larger."""
    gpu.plan_hopper(replace(problem, precision="half"), plan)


IMPLEMENTATIONS = (
    Implementation("cpu_thin", "cpu", partial(_plan_thin, "cpu"), _refuse_cpu_thin),
    Implementation("cpu_tiles", "cpu", cpu.plan_whole, _refuse_cpu_tiles),
    Implementation("cpu_widened", "cpu", partial(_plan_widened, "cpu")),
    Implementation("gpu_thin", "gpu", partial(_plan_thin, "gpu"), _refuse_gpu_thin),
    Implementation("gpu_hopper", "gpu", _plan_hopper, _refuse_hopper),
    Implementation("gpu_widened", "gpu", partial(_plan_widened, "gpu")),
    Implementation("reference", "reference", partial(_plan_widened, "reference")),
)
ROUNDING = (Implementation("reference", "reference", _plan_rounding),)
WIDENING = by_family(_plan_widening, cpu="cpu_vectors", gpu="gpu_vectors")
