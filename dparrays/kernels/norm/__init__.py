"""The kernels of group normalization, forward and backward. All but `gpu_small` run the `stages`."""

from ...selector import Implementation, by_family
from . import gpu_small
from .stages import plan_backward, plan_forward

_CPU, *_OTHERS = by_family(plan_forward, "cpu_vectors", "gpu_teams", "reference")
IMPLEMENTATIONS = (_CPU, Implementation("gpu_small", gpu_small.plan_forward, gpu_small.refuse), *_OTHERS)
BACKWARD_IMPLEMENTATIONS = by_family(plan_backward, "cpu_vectors", "gpu_teams", "reference")
