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

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ... import language as lang
from ...language import Kernel, NdItem
from ...layout import CHANNELS_LAST, Axes, Shape, Space, Tensor, dense_strides
from ...planning.deferral import decided, deferred
from ...planning.launch import flatten
from ...planning.plan import DeviceInfo, Plan, ceil_div
from ...problems import Convolution, Windows
from ..blocks.copy import image_order, packed, packed_result, parameter, with_unit_stride
from ..blocks.epilogue import Epilogue, output
from ..blocks.gemm.cpu.kernel import Microkernel, choose_microkernel
from ..blocks.gemm.cpu.schedule import spans
from ..blocks.gemm.cpu.sharing import Product, cores_for
from ..blocks.work import first_tasks, next_tasks
from .cpu_plain import plain_summer
from .cpu_tasks import Kind, Layer, Phase, open_task, sums_writer
from .lookahead import plan_inputs_lookahead, plan_lookahead
from .margins import stretches
from .phases import Phases, Tap, taps_by_phase
from .spatial_tiles import Extent, Footprint, Tiling, first_fitting, tiling_of, tilings

_MOST_PHASES = 9  # whose sums are held at once, if they span more than one row
_ENOUGH_TASKS = 8  # for each core: the last round of them then costs little, however empty
_TAP = Tap(0, Space(0, 0, 0))


class Algorithm(NamedTuple):
    """Two device functions, whose last argument is the algorithm's own."""

    prepare: Callable[..., int]  # (task, layer, own) gives the count of A's rows
    fill_sums: Callable[..., bool]  # (task, phase number, rows, layer, own) gives whether all are finite


class Work(NamedTuple):
    """An algorithm's products, for estimating their time."""

    rows: Callable[[Extent], int]  # of A, for a spatial tile of this size
    depth: int  # rows of a panel, over all products
    preparing: float  # vector multiply-adds that `prepare` takes for a row of A


@functools.lru_cache(256)
def layer_kernel(kind: Kind, algorithm: Algorithm) -> Kernel:
    (prepare, fill_sums), shape = algorithm, kind.shape
    sum_plainly, write_sums = plain_summer(shape), sums_writer(kind)

    @lang.kernel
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


@functools.lru_cache(64)
def _tap_table(windows: Windows, padding: Space, strides: Shape) -> np.ndarray:
    return np.array(flatten(taps_by_phase(windows, padding, Space(*strides))))


class LayerPlanner:
    """The host's side. Its channels and groups are those after merging."""

    def __init__(
        self, problem: Convolution, plan: Plan, lead: tuple[int, ...] = (0, 0, 0), numbers: str = "reals"
    ) -> None:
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
            shape=choose_microkernel(plan.device, plan.lanes, self.outputs, numbers),
            from_last=from_last or self.inputs == 1,  # one channel leaves nothing to transpose
            to_last=image_order(problem.y) == CHANNELS_LAST,
            epilogue=Epilogue(problem.activation.function, problem.residual is not None),
        )
        self.panels = ceil_div(self.outputs, self.kind.shape.nr)  # of a group
        multiply_adds = math.prod(self.positions) * problem.weight.size * self.merged // plan.lanes
        self.cores = decided(cores_for, plan, multiply_adds)

    def tasks(self, tiling: Tiling) -> int:
        return self.groups * tiling.count * self.panels

    def workers(self, tiling: Tiling) -> int:
        return min(self.tasks(tiling), self.cores)

    def is_uneven(self, tiling: Tiling) -> bool:
        """Whether one of two cores would idle for long. More cores are left to `cut`."""
        return self.cores == 2 and self.tasks(tiling) < 16 and self.tasks(tiling) % 2 > 0

    def cut(
        self,
        shifts: Sequence[tuple[int, ...]],
        unit: Space,
        too_large: Callable[[Tiling, int], bool],
        work: Work,
    ) -> tuple[LayerPlanner, Tiling, Footprint]:
        """Into tiles that are not `too_large`. Many cores may get smaller ones still, and narrower panels.

        The planner that it returns has those panels. This one stays as it is, for the search at other sizes.
        """

        def search(*positions: int) -> tuple[Microkernel, Extent]:
            cuts = tilings(Extent(*positions), shifts, self.phases.step, unit)
            tiling = first_fitting(cuts, too_large)
            if self.cores <= 2:
                return self.kind.shape, tiling.size
            product = Product(self.groups, work.depth, self.outputs, self.cores)
            ways, shapes = [], product.shapes(self.kind.shape, self.plan.device)
            for finer in itertools.chain([tiling], (finer for finer, _ in cuts)):
                rows = work.rows(finer.size)
                ways += [
                    (product.time(s, finer.count, rows, work.preparing) * more, s, finer)
                    for s, more in shapes
                ]
                if self.tasks(finer) >= _ENOUGH_TASKS * self.cores or rows <= 2:
                    break
            _, shape, tiling = min(ways)
            return shape, tiling.size

        found, layer = deferred(search, *self.positions), copy.copy(self)
        layer.kind = self.kind._replace(shape=decided(operator.itemgetter(0), found))
        layer.panels = ceil_div(self.outputs, layer.kind.shape.nr)
        tiling = tiling_of(self.positions, deferred(operator.itemgetter(1), found))
        return layer, tiling, Footprint(tiling.size, shifts, self.phases.step, unit)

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
                cell=Space(*map(operator.sub, phase, phases.lead)),
                taps=taps,
                sums=sum(map(operator.mul, map(operator.mod, phase, held), sum_strides)),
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
                tasks=plan.tasks(self.tasks(tiling), workers),
                tiling=tiling,
                phases=plan.records(self._phase_records(Space(*strides[1:4]))),
                phase_count=len(phases.taps),
                taps=plan.records(_tap_table(phases.windows, phases.padding, weight.strides[3:]), _TAP),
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
