"""The kernels of transposed convolution."""

from ...selector import Implementation
from . import cpu_dense, cpu_depthwise, cpu_narrow
from .reference import plan_reference

IMPLEMENTATIONS = (
    Implementation("cpu_depthwise_rows", cpu_depthwise.plan_rows, cpu_depthwise.refuse_rows),
    Implementation("cpu_depthwise_channels", cpu_depthwise.plan_channels, cpu_depthwise.refuse_channels),
    Implementation("cpu_dense", cpu_dense.plan_dense, cpu_dense.refuse),
    Implementation("cpu_narrow", cpu_narrow.plan_narrow, cpu_narrow.refuse),
    Implementation("reference", plan_reference),
)
