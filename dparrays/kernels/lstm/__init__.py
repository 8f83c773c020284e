"""The kernels of the LSTM and its input projection."""

from ...planning.selector import Implementation
from . import cpu_products, cpu_recurrence, gpu_recurrence, reference

PROJECTION_IMPLEMENTATIONS = (
    Implementation("cpu_tiles", "cpu", cpu_products.plan_projection),
    Implementation("gpu_tiles", "gpu", gpu_recurrence.plan_projection),
    Implementation("reference", "reference", reference.plan_projection),
)
IMPLEMENTATIONS = (
    Implementation("cpu_tiles", "cpu", cpu_recurrence.plan_lstm),
    Implementation("gpu_persistent", "gpu", gpu_recurrence.plan_lstm),
    Implementation("reference", "reference", reference.plan_lstm),
)
