"""Chooses a Winograd transform for each axis, by estimating times in vector multiply-adds of the GEMM.

    time = weights * (max(tiles, fetching) + packing) + tiles * (transforming + moving)

U, V and M are the transformed weights, inputs and products of `cpu.py`'s loop nest. They have an entry for
each point of a transform (`transforms.py`) and piece of the window (`axes.py`).

`weights` counts the vectors of U, each of which meets every tile. With few tiles, fetching it takes longer
than that. Each tile also has its vectors of V and M transformed, stored and loaded. Take F(4 x 4, 3 x 3) from
64 to 64 channels in 16 lanes. U has 36 * 64 * 4 = 9,216 vectors, and a tile has 2 * 36 * 4 = 288. They take 6
each to transform and 3 to move, so its 16 outputs take 11,808, where plain sums take 36,864.

Whether a layer `pays`, and which transforms its kernel unrolls, is decided once, for large images. For the
size at hand, `choose` may take a smaller transform through `tables.py`, since that has fewer weights to
fetch. A frozen weight keeps a packed form for each choice, so there are few, and a later one must be clearly
quicker.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ....layout import CHANNELS_LAST, Space
from ....planning.deferral import decided
from ....planning.plan import DeviceInfo, ceil_div, round_up
from ....problems import Convolution, Windows
from ...blocks.copy import image_order
from ...blocks.gemm.cpu.kernel import choose_microkernel
from ..cpu_layer import lanes_for, merged_groups, most_scratch
from ..phases import common_lead, positions_of
from .axes import DIRECT, AxisPlans, axis_plans, count_tiles, shortlist
from .transforms import Transforms, error_growth, input_matrix, output_matrix

_MOST_ERROR_GROWTH = 16.0  # then the error is at most 8e-6 of the largest result
_MOST_POINTS = 160  # of a tile, which bounds the unrolled code and the packed weights
SHORT_PITCH = 48  # of V, if its rows fit three vectors: a constant spares the GEMM registers
WIDE_COLUMNS = 4  # vectors of inputs that share a table's terms, if the channels allow
SHARED_CACHE_BYTES = 12 << 20  # that weights can count on
_LARGE_SIZES = 32, 70  # along an axis: most sizes that occur suit the best tile for one of these
_LARGE_BATCH = 64
# The points along (d, h, w) that small images may take. Huge frozen weights forgo those in between.
_FEW_POINTS = (4, 4, 4), (3, 3, 3), (1, 1, 1), (1, 1, 8)
_POINTS_BETWEEN = (5, 5, 5), (6, 6, 6), (1, 1, 4), (1, 1, 3), (1, 1, 5), (1, 3, 8), (1, 4, 6)
_HUGE_WEIGHTS = 2_000_000  # each further packed form of so many takes tens of MiB
_HELD_TILES, _HELD_PHASES = 16, 8  # that a task has in memory at once, roughly

# Times for one vector. They were fitted on a Zen 4, where the unit is a cycle. To check them on another
# processor, time layers with `choose` made to return each of `_choices`.
_TRANSFORMING = 3.0  # along one axis: two additions, and a share of the shuffling
_TERM, _WIDE_TERM = 3.0, 1.3  # of a table: a load and a multiply-add, and the lookup unless vectors share it
_MOVING, _MOVING_FAR = 3.0, 18.0  # a store and a load: within a core's cache, and beyond
_FETCHING, _FETCHING_FAR = 11.0, 18.0  # 64 bytes, at 6 a cycle from the shared cache, and from memory
_PACKING = 20.0  # to sum up transformed weights, and store them beyond the core's cache
_NARROW, _NARROW_TRANSPOSED = 1.2, 2.5  # a multiply-add of `cpu_narrow`, and if it transposes the images
_LEAST_GAIN = 1.25  # over plain sums, which are more exact, and have smaller weights
_CLEARLY = 1.04  # the gain for which another transform is worth compiling, or packing
_LARGE_WEIGHTS, _WORTH_A_FORM = 1 << 18, 1.08  # the gain for which so many are packed again within an octave
_NO_LEAD = Space(0, 0, 0)

Purpose = Literal["frozen", "repacked", "gradient"]  # of the weights


class _Layer(NamedTuple):
    """All but the image's size."""

    windows: Windows
    padding: Space
    lead: Space  # that aligns the phases
    inputs: int  # of merged groups, like the outputs
    outputs: int
    lanes: int
    device: DeviceInfo
    purpose: Purpose


class Choice(NamedTuple):
    axes: AxisPlans
    lead: Space  # positions count from so many cells before the first output
    unrolled: tuple[Transforms, ...]  # that the kernel is compiled for, like the next
    is_short: bool  # whether V has `SHORT_PITCH`

    @property
    def transforms(self) -> Transforms:
        return _transforms(self.axes)


def _transforms(axes: AxisPlans) -> Transforms:
    return Transforms(*[axis.transform for axis in axes])


class _Estimate:
    """The time of a layer with these transforms, for any number of tiles."""

    def __init__(self, axes: AxisPlans, layer: _Layer, is_unrolled: bool) -> None:
        device, lanes, transforms = layer.device, layer.lanes, _transforms(axes)
        points = math.prod(t.points for t in transforms)
        nr = choose_microkernel(device, lanes, layer.outputs).nr
        pieces, phases = math.prod(len(a.starts) for a in axes), math.prod(a.phases for a in axes)
        columns = round_up(layer.outputs, nr) // lanes
        self.weights = math.prod(len(axis.weights) for axis in axes) * layer.inputs * columns  # vectors
        self.fetching = (
            _FETCHING_FAR if self.weights * device.vector_bytes > SHARED_CACHE_BYTES else _FETCHING
        )
        self.packing = 0 if layer.purpose == "frozen" else _PACKING

        v = points * pieces * ceil_div(layer.inputs, lanes)  # vectors of V for a tile
        m = points * phases * columns  # and of M
        least_scratch = math.prod(axis.spacing for axis in axes) * (v + m) * device.vector_bytes
        self.is_possible = (
            math.prod(map(error_growth, transforms)) <= _MOST_ERROR_GROWTH
            and points <= _MOST_POINTS
            and 2 * least_scratch <= most_scratch(device)  # with the staged inputs and the sums
        )
        # A task holds all of V, and one panel of M and of the sums.
        sums = math.prod(t.outputs for t in transforms) * min(phases, _HELD_PHASES)
        self.cached_tiles = device.cache_bytes / ((v + (points + sums) * nr // lanes) * device.vector_bytes)
        if layer.purpose == "gradient":  # V is made again for each panel, and M for each block of inputs
            panel_bytes = self.weights // columns * nr * 4  # of dU in float32, which gets half the cache
            blocks = ceil_div(2 * panel_bytes, device.cache_bytes)
            v, m = v * ceil_div(layer.outputs, nr), m * blocks
        self.vectors = v + m
        if is_unrolled:
            self.transforming = (v + m) * sum(t.points > 1 for t in transforms) * _TRANSFORMING
        else:
            inward, outward = (
                math.prod(np.count_nonzero(matrix(t)) / t.points for t in transforms)  # terms for a point
                for matrix in (input_matrix, output_matrix)
            )
            term = _WIDE_TERM if layer.inputs % (WIDE_COLUMNS * lanes) == 0 else _TERM
            self.transforming = v * inward * term + m * outward * _WIDE_TERM

    def multiplying(self, tiles: int) -> float:
        """The GEMM's lowest tile has two rows."""
        overlapped = (round_up(tiles, 2) ** 3 + self.fetching**3) ** (1 / 3)  # a smooth maximum
        return float(self.weights * (overlapped + self.packing))

    def time(self, tiles: int) -> float:
        moving = _MOVING_FAR if min(tiles, _HELD_TILES) > self.cached_tiles else _MOVING
        whole = self.multiplying(tiles) + tiles * (self.transforming + self.vectors * moving)
        return whole if self.is_possible else math.inf


def _aligned_padding(layer: _Layer) -> list[int]:
    return [padding - lead for padding, lead in zip(layer.padding, layer.lead, strict=True)]


@functools.lru_cache(256)
def _for_large_images(layer: _Layer) -> dict[AxisPlans, float]:
    """The quickest transforms, and how many times quicker than plain sums they make the whole layer.

    Both ways also stream the images from and to memory.
    """
    gains: dict[AxisPlans, float] = {}
    for size in _LARGE_SIZES:
        image = _LARGE_BATCH, *(size * window.dilation for window in layer.windows)
        lists = map(shortlist, layer.windows, _aligned_padding(layer), image[1:])
        direct, *others = itertools.product(*(plans.values() for plans in lists))
        times = {
            axes: _Estimate(axes, layer, True).time(count_tiles(axes, image)) for axes in others or [direct]
        }
        best = min(times, key=times.__getitem__)
        if all(times.get(axes, math.inf) > times[best] * _CLEARLY for axes in gains):
            outputs = layer.outputs * math.prod(window.up_stride for window in layer.windows)
            streaming = math.prod(image) * (layer.inputs + outputs) / layer.lanes * _MOVING_FAR
            plain = _Estimate(direct, layer, True).multiplying(math.prod(image))
            gains[best] = (plain + streaming) / (times[best] + streaming)
    return gains


def _is_short(axes: AxisPlans, layer: _Layer) -> bool:
    """A vector may be stored from a row's last column on."""
    columns = math.prod(len(axis.starts) for axis in axes) * layer.inputs
    return columns - (layer.inputs - 1) % layer.lanes - 1 + layer.lanes <= SHORT_PITCH


@functools.lru_cache(256)
def _choices(layer: _Layer) -> tuple[float, list[tuple[Choice, _Estimate]]]:
    """The gain for large images. And the choices, in the order in which they are preferred."""
    gains = _for_large_images(layer._replace(purpose="frozen") if layer.purpose == "repacked" else layer)
    lists = list(map(shortlist, layer.windows, _aligned_padding(layer), [_LARGE_SIZES[0]] * 3))
    weights = layer.inputs * layer.outputs * math.prod(window.size for window in layer.windows)
    table = _FEW_POINTS + _POINTS_BETWEEN * (layer.purpose != "frozen" or weights < _HUGE_WEIGHTS)
    smaller = [
        tuple(plans.get(n, plans[1]) for plans, n in zip(lists, points, strict=True)) for points in table
    ]
    direct = tuple(axis_plans(*axis)[0] for axis in zip(layer.windows, layer.padding, strict=True))
    unrolled = tuple(dict.fromkeys(map(_transforms, gains)))
    is_short = all(_is_short(a, layer) for a in gains)
    choices = []
    for axes in dict.fromkeys([*gains, *smaller]):
        is_direct = all(axis.transform == DIRECT for axis in axes)  # then a lead would only add positions
        axes, lead = (direct, _NO_LEAD) if is_direct else (axes, layer.lead)
        if _is_short(axes, layer) or not is_short:
            choices.append((Choice(axes, lead, unrolled, is_short), _Estimate(axes, layer, axes in gains)))
    return max(gains.values()), choices


def _layer_of(problem: Convolution, device: DeviceInfo, purpose: Purpose) -> _Layer:
    lanes, merged = lanes_for(problem, device), merged_groups(problem, device)
    inputs, outputs = problem.group_inputs * merged, problem.group_outputs * merged
    return _Layer(
        problem.windows, problem.padding, common_lead(problem), inputs, outputs, lanes, device, purpose
    )


def pays(problem: Convolution, device: DeviceInfo, purpose: Purpose, least: float = _LEAST_GAIN) -> bool:
    """False if plain sums are about as quick at any size."""
    layer = _layer_of(problem, device, purpose)
    gain = _choices(layer)[0]
    if purpose != "gradient" and all(window.down_stride == 1 for window in problem.windows):
        # The rival is then `cpu_narrow`, which leaves no lanes idle.
        transposes = problem.groups > 1 and image_order(problem.y) == CHANNELS_LAST
        gain *= min((_NARROW_TRANSPOSED if transposes else _NARROW) * problem.group_outputs / layer.lanes, 1)
    return gain > least


def _times(layer: _Layer, images: Mapping[Space, tuple[int, ...]]) -> list[float]:
    """Of each choice. `images` has the batch and the positions, for each lead."""
    return [each.time(count_tiles(choice.axes, images[choice.lead])) for choice, each in _choices(layer)[1]]


def _quickest(times: Sequence[float]) -> int:
    best = 0
    for at, time in enumerate(times):
        best = at if time * _CLEARLY < times[best] else best
    return best


@functools.lru_cache(256)
def _for_an_octave(layer: _Layer, batch: int, tops: tuple[int, ...]) -> int:
    """The choice for positions up to these powers of two. Most are such a power, or seven eighths of one."""
    images = ((batch, *(ceil_div(top * eighths, 8) for top in tops)) for eighths in (7, 8))
    times = (_times(layer, dict.fromkeys((layer.lead, _NO_LEAD), image)) for image in images)
    return _quickest([*map(operator.mul, *times)])


def choose(problem: Convolution, device: DeviceInfo, purpose: Purpose) -> Choice:
    """For the size at hand, of a layer for which it `pays`."""
    layer = _layer_of(problem, device, purpose)
    is_large = purpose == "frozen" and problem.weight.size >= _LARGE_WEIGHTS

    def best_for(batch: int, *positions: int) -> int:
        images = {_NO_LEAD: (batch, *positions[:3]), layer.lead: (batch, *positions[3:])}
        best = _quickest(times := _times(layer, images))
        if not is_large:
            return best
        usual = _for_an_octave(layer, batch, tuple([1 << (n - 1).bit_length() for n in positions[:3]]))
        return usual if times[usual] <= times[best] * _WORTH_A_FORM else best

    positions = *positions_of(problem, _NO_LEAD), *positions_of(problem, layer.lead)
    return _choices(layer)[1][decided(best_for, problem.x.shape[0], *positions)][0]
