"""The kernels of convolution, transposed or not."""

from ...planning.selector import Implementation
from . import cpu_dense, cpu_narrow, cpu_pointwise, depthwise, gpu_dense, gpu_depthwise, gpu_narrow
from .borders import Reads, with_borders
from .phases import refuse_extremes
from .reference import plan_reference
from .winograd import cpu as winograd

_FLOATS, _INTEGERS, _BORDERS = Reads(), Reads(integers=True), Reads(borders=True)
_KERNELS = {
    Implementation("cpu_depthwise_rows", "cpu", depthwise.plan_rows, depthwise.refuse_rows): _INTEGERS,
    Implementation(
        "cpu_depthwise_channels", "cpu", depthwise.plan_channels, depthwise.refuse_channels
    ): _INTEGERS,
    Implementation("cpu_pointwise", "cpu", cpu_pointwise.plan_pointwise, cpu_pointwise.refuse): _FLOATS,
    Implementation("cpu_winograd", "cpu", winograd.plan_winograd, winograd.refuse): _BORDERS,
    Implementation("cpu_dense", "cpu", cpu_dense.plan_dense, cpu_dense.refuse): _BORDERS,
    Implementation("cpu_narrow", "cpu", cpu_narrow.plan_narrow, cpu_narrow.refuse): _FLOATS,
    Implementation(
        "gpu_depthwise_channels", "gpu", gpu_depthwise.plan_depthwise, gpu_depthwise.refuse
    ): _INTEGERS,
    Implementation("gpu_depthwise", "gpu", depthwise.plan_columns, depthwise.refuse_columns): _INTEGERS,
    Implementation("gpu_hopper", "gpu", gpu_dense.plan_hopper, gpu_dense.refuse_hopper): _FLOATS,
    Implementation("gpu_narrow", "gpu", gpu_narrow.plan_narrow, gpu_narrow.refuse): _FLOATS,
    Implementation("gpu_dense", "gpu", gpu_dense.plan_dense, refuse_extremes): _FLOATS,
    Implementation("reference", "reference", plan_reference): _INTEGERS,
}
IMPLEMENTATIONS = with_borders(_KERNELS)
