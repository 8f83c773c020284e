"""The kernels of average pooling and unpooling."""

from ...planning.selector import Implementation, by_family
from ..blocks.stencil import cpu, gpu
from . import whole
from .reference import plan_average
from .shares import as_stencil

IMPLEMENTATIONS = (
    *(
        i._replace(refuse=whole.refuse)
        for i in by_family(whole.plan_whole, cpu="cpu_global", gpu="gpu_global")
        if i.family != "reference"
    ),
    Implementation(
        "cpu_rows",
        "cpu",
        lambda problem, plan: cpu.plan_rows(as_stencil(problem), plan),
        lambda problem, _: cpu.refuse_rows(problem.y, problem.windows),
    ),
    Implementation("cpu_channels", "cpu", lambda problem, plan: cpu.plan_channels(as_stencil(problem), plan)),
    Implementation(
        "gpu_columns",
        "gpu",
        lambda problem, plan: gpu.plan_columns(as_stencil(problem), plan),
        lambda problem, _: gpu.refuse(problem.windows, problem.padding),
    ),
    Implementation("reference", "reference", plan_average),
)
