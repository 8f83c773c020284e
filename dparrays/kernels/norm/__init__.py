"""The kernels of group normalization, forward and backward."""

from ...selector import Implementation
from . import cpu, gpu, gpu_small, reference

IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_forward),
    Implementation("gpu_small", gpu_small.plan_forward, gpu_small.refuse),
    Implementation("gpu_teams", gpu.plan_forward),
    Implementation("reference", reference.plan_forward),
)
BACKWARD_IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_backward),
    Implementation("gpu_teams", gpu.plan_backward),
    Implementation("reference", reference.plan_backward),
)
