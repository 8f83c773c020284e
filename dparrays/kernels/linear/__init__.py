"""The kernels of `linear`."""

from ...planning.selector import Implementation
from . import cpu, gpu, reference

IMPLEMENTATIONS = (
    Implementation("cpu_tiles", "cpu", cpu.plan_linear, cpu.refuse),
    Implementation("gpu_hopper", "gpu", gpu.plan_hopper, gpu.refuse_hopper),
    Implementation("gpu_tiles", "gpu", gpu.plan_tiles),
    Implementation("reference", "reference", reference.plan_linear),
)
