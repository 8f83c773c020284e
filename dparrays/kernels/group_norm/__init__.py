"""The kernels of group normalization, forward and backward."""

from ...selector import Implementation
from . import cpu, reference

IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_forward),
    Implementation("reference", reference.plan_forward),
)
BACKWARD_IMPLEMENTATIONS = (
    Implementation("cpu_vectors", cpu.plan_backward),
    Implementation("reference", reference.plan_backward),
)
