"""The kernels of average unpooling."""

from ...selector import Implementation
from . import cpu
from .reference import plan_reference

IMPLEMENTATIONS = (
    Implementation("cpu_rows", cpu.plan_rows, cpu.refuse_rows),
    Implementation("cpu_channels", cpu.plan_channels),
    Implementation("reference", plan_reference),
)
