"""The kernels of group normalization, forward and backward."""

from ...selector import Implementation
from . import cpu, gpu, reference

IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_forward),
    Implementation("gpu_teams", gpu.plan_forward),
    Implementation("reference", reference.plan_forward),
)
BACKWARD_IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_backward),
    Implementation("gpu_teams", gpu.plan_backward),
    Implementation("reference", reference.plan_backward),
)
