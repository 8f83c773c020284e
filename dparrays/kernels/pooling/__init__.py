"""The kernels of average pooling and unpooling."""

from ...selector import Implementation
from . import tuned
from .reference import plan_reference

IMPLEMENTATIONS = (
    Implementation("cpu_rows", tuned.plan_rows, tuned.refuse_rows),
    Implementation("cpu_channels", tuned.plan_channels),
    Implementation("gpu_columns", tuned.plan_columns, tuned.refuse_columns),
    Implementation("reference", plan_reference),
)
