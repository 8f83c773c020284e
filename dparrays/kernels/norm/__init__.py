"""The kernels of the norms, forward and backward.

stages          group norm and batch norm as passes over the images: start here
tables          what the stages are given, and leave for each other
passes/         how each device runs them
gpu_small       group norm of small arrays, in one launch
merging         the statistics of two tiles together
rows            layer norm and RMS norm
"""

from ...planning.selector import Implementation, by_family
from . import gpu_small, rows
from .stages import plan_backward, plan_forward

_CPU, *_OTHERS = by_family(plan_forward, cpu="cpu_vectors", gpu="gpu_teams")
IMPLEMENTATIONS = (
    _CPU,
    Implementation("gpu_small", "gpu", gpu_small.plan_forward, gpu_small.refuse),
    *_OTHERS,
)
BACKWARD_IMPLEMENTATIONS = by_family(plan_backward, cpu="cpu_vectors", gpu="gpu_teams")
ROW_IMPLEMENTATIONS = by_family(rows.plan_forward, cpu="cpu_rows", gpu="gpu_rows")
ROW_BACKWARD_IMPLEMENTATIONS = by_family(rows.plan_backward, cpu="cpu_rows", gpu="gpu_rows")
