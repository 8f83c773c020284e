"""The kernels of `attention`: a running softmax over blocks of keys, so that no score is stored.

work        the tasks, and which blocks each of them sees; the merge of split keys
softmax     the running softmax
dropout     which weights are kept
gradients   what the backward kernels share, which are `cpu_backward`, `hopper_backward` and part of `gpu`
cpu         panels of queries in the lanes of vectors
cpu_few     a few queries, as in decoding, with a head's features in the lanes
hopper      TMA and `wgmma`, with the plan and the float32 split in `hopper_plan`, from `hopper_parts`
gpu         tiles in local memory, for any other GPU
"""

from functools import partial
from typing import Any

from ...planning.selector import Implementation, takes_everything
from . import cpu, cpu_backward, cpu_few, gpu, hopper_backward, hopper_plan, reference
from .gradients import plan_gradients

IMPLEMENTATIONS = (
    Implementation("cpu_few", "cpu", cpu_few.plan_attention, cpu_few.refuse),
    Implementation("cpu_panels", "cpu", cpu.plan_attention),
    Implementation("gpu_hopper", "gpu", hopper_plan.plan_attention, hopper_plan.refuse),
    Implementation("gpu_tiles", "gpu", gpu.plan_attention, gpu.refuse),
    Implementation("reference", "reference", reference.plan_attention),
)


def _backward(
    name: str, family: str, plan_passes: Any, refuse: Any = takes_everything, unit: float = 1.0
) -> Implementation:
    return Implementation(
        name, family, partial(plan_gradients, IMPLEMENTATIONS, family, plan_passes, unit), refuse
    )


BACKWARD_IMPLEMENTATIONS = (
    _backward("cpu_panels", "cpu", cpu_backward.plan_passes),
    _backward("gpu_hopper", "gpu", hopper_backward.plan_passes, hopper_backward.refuse, hopper_backward.UNIT),
    _backward(
        "gpu_tiles", "gpu", gpu.plan_passes, lambda problem, device: gpu.refuse(problem.forward, device)
    ),
    _backward("reference", "reference", reference.plan_passes),
)
