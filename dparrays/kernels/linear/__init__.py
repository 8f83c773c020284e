"""The kernels of `linear`."""

from ...selector import Implementation
from . import cpu, reference

IMPLEMENTATIONS = (
    Implementation("cpu_tiles", cpu.plan_linear, cpu.refuse),
    Implementation("reference", reference.plan_linear),
)
