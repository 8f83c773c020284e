"""The kernels of `linear`, which `matmul` and the gradients of both are made of."""

from functools import partial

from ...planning.selector import Implementation
from . import cpu, forms, gpu, reference

IMPLEMENTATIONS = (
    Implementation("cpu_thin", "cpu", forms.unpaired(partial(forms.plan_as_thin, "cpu")), cpu.refuse_thin),
    Implementation("cpu_tiles", "cpu", forms.unpaired(cpu.plan_tiles)),
    Implementation("gpu_thin", "gpu", partial(forms.plan_as_thin, "gpu"), gpu.refuse_thin),
    Implementation("gpu_hopper", "gpu", gpu.plan_hopper, gpu.refuse_hopper),
    Implementation("gpu_tiles", "gpu", forms.unpaired(gpu.plan_tiles)),
    Implementation("reference", "reference", forms.unpaired(reference.plan_linear)),
)
