"""The kernels of `attention`: a running softmax over blocks of keys, so that no score is stored.

work        the tasks, and which blocks each of them sees; the merge of split keys
softmax     the running softmax
cpu         panels of queries in the lanes of vectors
cpu_few     a few queries, as in decoding, with a head's features in the lanes
hopper      TMA and `wgmma`, with the plan and the float32 split in `hopper_plan`
gpu         tiles in local memory, for any other GPU
"""

from ...planning.selector import Implementation
from . import cpu, cpu_few, gpu, hopper_plan, reference

IMPLEMENTATIONS = (
    Implementation("cpu_few", "cpu", cpu_few.plan_attention, cpu_few.refuse),
    Implementation("cpu_panels", "cpu", cpu.plan_attention),
    Implementation("gpu_hopper", "gpu", hopper_plan.plan_attention, hopper_plan.refuse),
    Implementation("gpu_tiles", "gpu", gpu.plan_attention, gpu.refuse),
    Implementation("reference", "reference", reference.plan_attention),
)
