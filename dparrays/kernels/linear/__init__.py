"""The kernels of `linear`."""

from functools import partial

from ...planning.selector import Implementation
from . import cpu, gpu, reference, thin

IMPLEMENTATIONS = (
    Implementation("cpu_thin", "cpu", partial(thin.plan_thin, "cpu"), cpu.refuse_thin),
    Implementation("cpu_deep", "cpu", partial(thin.plan_deep, "cpu", cpu.plan_batched), cpu.refuse_deep),
    Implementation("cpu_tiles", "cpu", cpu.plan_linear, cpu.refuse),
    Implementation("gpu_thin", "gpu", partial(thin.plan_thin, "gpu"), thin.refuse_thin),
    Implementation("gpu_deep", "gpu", partial(thin.plan_deep, "gpu", gpu.plan_batched), gpu.refuse_deep),
    Implementation("gpu_hopper", "gpu", gpu.plan_hopper, gpu.refuse_hopper),
    Implementation("gpu_tiles", "gpu", gpu.plan_tiles),
    Implementation("reference", "reference", reference.plan_linear),
)
