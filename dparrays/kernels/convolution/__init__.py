"""The kernels of convolution, transposed or not."""

from ...planning.selector import Implementation
from . import cpu_dense, cpu_narrow, cpu_pointwise, depthwise, gpu_dense, gpu_depthwise, gpu_narrow
from .borders import with_borders
from .phases import refuse_extremes
from .reference import plan_reference
from .winograd import cpu as winograd

_KERNELS = (
    Implementation("cpu_depthwise_rows", "cpu", depthwise.plan_rows, depthwise.refuse_rows),
    Implementation("cpu_depthwise_channels", "cpu", depthwise.plan_channels, depthwise.refuse_channels),
    Implementation("cpu_pointwise", "cpu", cpu_pointwise.plan_pointwise, cpu_pointwise.refuse),
    Implementation("cpu_winograd", "cpu", winograd.plan_winograd, winograd.refuse),
    Implementation("cpu_dense", "cpu", cpu_dense.plan_dense, cpu_dense.refuse),
    Implementation("cpu_narrow", "cpu", cpu_narrow.plan_narrow, cpu_narrow.refuse),
    Implementation("gpu_depthwise_channels", "gpu", gpu_depthwise.plan_depthwise, gpu_depthwise.refuse),
    Implementation("gpu_depthwise", "gpu", depthwise.plan_columns, depthwise.refuse_columns),
    Implementation("gpu_hopper", "gpu", gpu_dense.plan_hopper, gpu_dense.refuse_hopper),
    Implementation("gpu_narrow", "gpu", gpu_narrow.plan_narrow, gpu_narrow.refuse),
    Implementation("gpu_dense", "gpu", gpu_dense.plan_dense, refuse_extremes),
    Implementation("reference", "reference", plan_reference),
)
IMPLEMENTATIONS = with_borders(_KERNELS)
