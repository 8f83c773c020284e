"""The kernels of the norms, forward and backward.

stages          group norm and batch norm as passes over the images: start here
tables          what the stages are given, and leave for each other
passes/         how each device runs them
merging         the statistics of two tiles together
rows            layer norm and RMS norm
"""

from functools import partial

from ...planning.plan import DeviceInfo
from ...planning.selector import Implementation, by_family
from ...problems import GroupNorm
from . import rows
from .stages import plan_backward, plan_forward

_MOST_ELEMENTS, _LARGEST_GROUP = 1 << 19, 1 << 13  # for which launches cost more than the work
_MOST_GROUPS = 1024  # more would not run side by side


def _refuse_large(problem: GroupNorm, _device: DeviceInfo) -> str | None:
    if problem.given or problem.lengths or problem.across_batch:
        return "it works out the statistics of whole groups within a sample"
    if problem.x.size > min(_MOST_ELEMENTS, _LARGEST_GROUP * problem.count.size):
        return f"it is for at most {_MOST_ELEMENTS} values, in groups of at most {_LARGEST_GROUP}"
    return f"it is for at most {_MOST_GROUPS} groups" if problem.count.size > _MOST_GROUPS else None


_CPU, *_OTHERS = by_family(plan_forward, cpu="cpu_vectors", gpu="gpu_teams")
IMPLEMENTATIONS = (
    _CPU,
    Implementation("gpu_small", "gpu", partial(plan_forward, "small"), _refuse_large),
    *_OTHERS,
)
BACKWARD_IMPLEMENTATIONS = by_family(plan_backward, cpu="cpu_vectors", gpu="gpu_teams")
ROW_IMPLEMENTATIONS = by_family(rows.plan_forward, cpu="cpu_rows", gpu="gpu_rows")
ROW_BACKWARD_IMPLEMENTATIONS = by_family(rows.plan_backward, cpu="cpu_rows", gpu="gpu_rows")
