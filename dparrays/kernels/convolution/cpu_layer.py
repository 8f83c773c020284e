"""The loop that the CPU's dense and Winograd convolutions share, with output channels in the lanes.

    for each group and spatial tile:
        prepare the tile's inputs                   # the algorithm's; once for all its panels
        for each panel of NR output channels:       # a task
            for each stride phase:                  # one, unless the convolution is transposed
                sums = bias + the phase's products  # the algorithm's
                if a sum is not finite: redo them plainly
            y = epilogue(sums)

x is read once with each tile's halo, y is written once, and each tile reads all the packed weights.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...language import Kernel, NdItem, kernel, offset
from ...layout import CHANNELS_LAST, Axes, Space, Tensor, dense_strides
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution
from ..blocks.copy import image_order, packed, packed_result, parameter, with_unit_stride
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.cpu.kernel import choose_microkernel
from ..blocks.gemm.cpu.schedule import spans
from ..blocks.work import first_tasks, next_tasks
from .cpu_plain import plain_summer
from .cpu_tasks import Kind, Layer, Phase, open_task, sums_writer
from .lookahead import plan_inputs_lookahead, plan_lookahead
from .margins import stretches
from .phases import Phases, Tap
from .spatial_tiles import Extent, Footprint, Tiling

_MOST_PHASES = 9  # whose sums are held at once, if they span more than one row
_LEAST_WORK = 150_000  # vector multiply-adds that pay for waking another core


class Algorithm(NamedTuple):
    """Two device functions, whose last argument is the algorithm's own."""

    prepare: Callable[..., int]  # (task, layer, own) gives the count of A's rows
    fill_sums: Callable[..., bool]  # (task, phase number, rows, layer, own) gives whether all are finite


@functools.lru_cache(256)
def layer_kernel(kind: Kind, algorithm: Algorithm) -> Kernel:
    (prepare, fill_sums), shape = algorithm, kind.shape
    sum_plainly, write_sums = plain_summer(shape), sums_writer(kind)

    @kernel
    def convolve_tiles(item: NdItem, layer: Layer, own: Any) -> None:
        (start, stop), prepared, rows = first_tasks(item, layer.tasks), -1, 0
        while start < stop:
            for index in range(start, stop):
                task = open_task(index, item.get_global_id(0), shape, layer)
                if index // layer.grid[2] != prepared:
                    prepared, rows = index // layer.grid[2], prepare(task, layer, own)
                for number in range(layer.phase_count):
                    if not fill_sums(task, number, rows, layer, own):
                        sum_plainly(task, layer.phases[number], layer)
                    if layer.phases[number].is_last_held:
                        write_sums(task, layer.phases[number], layer)
            start, stop = next_tasks(item, layer.tasks, start)

    return convolve_tiles


def most_scratch(device: DeviceInfo) -> int:
    """In bytes, for each core."""
    return min(8 * device.cache_bytes, (48 << 20) // device.compute_units)


def lanes_for(problem: Convolution, device: DeviceInfo) -> int:
    return device.vector_bytes // (8 if problem.y.dtype == "float64" else 4)


def merged_groups(problem: Convolution, device: DeviceInfo) -> int:
    """How many narrow groups share one vector of outputs, with zeros between their weights."""
    most = max(lanes_for(problem, device) // max(problem.group_outputs, 1), 1)
    return next(count for count in range(most, 0, -1) if problem.groups % count == 0)


@contextmanager
def _results(problem: Convolution, plan: Plan) -> Iterator[tuple[Tensor, Tensor | None]]:
    """y and the residual with like strides, of which the last in `image_order` is 1."""
    y, residual, order = problem.y, problem.residual, image_order(problem.y)
    if y.strides[order[-1]] == 1 and (residual or y).strides == y.strides:
        yield y, residual
        return
    residual = residual and packed(plan, residual, order)
    with packed_result(plan, y, order) as y:
        yield y.view(y.shape, dense_strides(y.shape, order)), residual  # also along axes of size 1


class LayerPlanner:
    """The host's side. Its channels and groups are those after merging."""

    def __init__(self, problem: Convolution, plan: Plan, lead: tuple[int, ...] = (0, 0, 0)) -> None:
        self.problem, self.plan, self.merged = problem, plan, merged_groups(problem, plan.device)
        self.groups = problem.groups // self.merged
        self.inputs, self.outputs = problem.group_inputs * self.merged, problem.group_outputs * self.merged
        self.x, from_last = with_unit_stride(plan, problem.x)
        self.cells = stretches(problem)
        self.phases = phases = Phases(problem, dense_strides(problem.weight.shape[3:]), lead)
        self.positions = Extent(problem.x.shape[0], *phases.positions)
        rows = phases.stride.h if phases.stride.h * phases.stride.w <= _MOST_PHASES else 1
        self.held = Extent(1, 1, rows, phases.stride.w)  # phases, along each axis
        self.kind = Kind(
            shape=choose_microkernel(plan.device, plan.lanes, self.outputs),
            from_last=from_last or self.inputs == 1,  # one channel leaves nothing to transpose
            to_last=image_order(problem.y) == CHANNELS_LAST,
            epilogue=Epilogue(problem.activation.function, problem.residual is not None),
        )
        self.panels = ceil_div(self.outputs, self.kind.shape.nr)  # of a group
        work = math.prod(self.positions) * problem.weight.size * self.merged // plan.lanes
        self.cores = plan.workers(ceil_div(work, _LEAST_WORK) or 1)

    def workers(self, tiling: Tiling) -> int:
        return min(self.groups * tiling.count * self.panels, self.cores)

    def is_uneven(self, tiling: Tiling) -> bool:
        """Whether some cores would idle for long."""
        tasks = self.groups * tiling.count * self.panels
        return tasks < 8 * self.cores and tasks % self.cores > 0

    def sums_shape(self, tiling: Tiling) -> tuple[int, ...]:
        return *map(math.prod, zip(tiling.size, self.held, strict=True)), self.kind.shape.nr

    def sum_strides(self, tiling: Tiling) -> Extent:
        """From one position to the next."""
        return Extent(*map(operator.mul, dense_strides(self.sums_shape(tiling)), self.held))

    def _phase_records(self, sum_strides: Space) -> list[Phase]:
        phases, held = self.phases, self.held[1:]
        numbers = itertools.product(*map(range, phases.stride))
        return [
            Phase(
                cell=Space(*(r - lead for r, lead in zip(phase, phases.lead, strict=True))),
                taps=taps,
                sums=offset([r % count for r, count in zip(phase, held, strict=True)], sum_strides),
                is_last_held=(index + 1) % math.prod(held) == 0,
            )
            for index, (phase, taps) in enumerate(zip(numbers, spans(phases.taps), strict=True))
        ]

    def launch(
        self, algorithm: Algorithm, own: Any, tiling: Tiling, footprint: Footprint, parts: int
    ) -> None:
        """A task prefetches in so many `parts`: one after each of its GEMM's tiles."""
        problem, plan, phases, weight = self.problem, self.plan, self.phases, self.problem.weight
        workers, shape, nr = self.workers(tiling), self.sums_shape(tiling), self.kind.shape.nr
        strides = dense_strides(shape)
        offsets = [
            offset(tap, weight.strides[3:]) for tap in itertools.product(*map(range, weight.shape[3:]))
        ]
        cells = map(math.prod, zip(tiling.size[1:], phases.stride, strict=True))
        with _results(problem, plan) as (y, residual):
            layer = Layer(
                x=self.x.array(Axes),
                weight=weight.pick([0, 1, 2]).array(),
                bias=parameter(plan, problem.bias, y.shape[1]),
                y=y.array(Axes),
                out=output(y, residual, problem.activation.parameters),
                merged=self.merged,
                grid=(self.groups, tiling.count, self.panels),
                tasks=plan.tasks(self.groups * tiling.count * self.panels, workers),
                tiling=tiling,
                phases=plan.records(self._phase_records(Space(*strides[1:4]))),
                phase_count=len(phases.taps),
                taps=plan.records([Tap(offsets[i], shift) for i, shift in itertools.chain(*phases.taps)]),
                stretches=plan.records([*itertools.chain(*self.cells)]),
                stretch_counts=Space(*map(len, self.cells)),
                up_stride=phases.stride,
                step=phases.step,
                held_rows=self.held.h,
                sum_strides=self.sum_strides(tiling),
                sums=plan.scratch((workers, nr + math.prod(shape))).array(),
                parts=parts,
                x_box=plan_inputs_lookahead(plan, self.x, self.inputs, footprint, parts * self.panels),
                y_box=plan_lookahead(plan, y, (tiling.size.n, min(self.outputs, nr), *cells), 0, parts),
            )
            plan.launch_workers(layer_kernel(self.kind, algorithm), layer.tasks, layer, sizes=own)
