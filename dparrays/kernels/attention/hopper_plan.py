"""The plan of the Hopper kernel: its form, and operands as the TMA can copy them.

A float32 is first cut into bfloat16 pieces of 8 bits each, which keep its range. Scores get three pieces and
six products, since an exponential magnifies their error. Weights and values get two pieces and three
products, which leaves an error of 2**-18 in each term. An infinity stays in the last piece alone, which meets
only the other factor's first, and so never a zero. Halves out of the TMA's reach are copied as one piece.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ... import language as lang
from ...dtypes import HALF_TYPES
from ...language import Array, Divisor, Kernel, NdItem, Pointer
from ...language._hopper import WGMMA_ROWS
from ...language.typed import rounded
from ...layout import Shape, Tensor, TensorMap
from ...planning.plan import NARROW_INDEX_LIMIT, DeviceInfo, Plan, ceil_div, round_up
from ...problems import Attention
from ..blocks.gemm.gpu.hopper.ring import Stages
from ..blocks.gemm.gpu.hopper.tile import MOST_STAGES
from . import work
from .hopper import attention_kernel
from .hopper_parts import DEPTH, PANEL, ROW_BYTES, Form, Schedule, has_chunks
from .work import Work

_LANES = 4
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_LONGEST_STRIDE = 1 << 36  # in elements; a tensor map's are below 2**40 bytes
_SPARE_REGISTERS = 28  # that a consumer needs beside its scores, weights and sums


class _Cutting(NamedTuple):
    items: int
    grid: tuple[Divisor, ...]  # batch, heads, length, vectors of a row
    strides: Shape  # of the pieces
    pitch: int  # from one piece of a row to the next


@functools.cache
def _cutting_kernel(pieces: int, has_vectors: bool) -> Kernel:
    @lang.unrolled
    def cut(index: int, x: Array, lengths: Array, target: Pointer, s: _Cutting) -> None:
        *row, vector = lang.unravel(index, s.grid)
        first = vector * _LANES

        def cut_vector() -> None:
            lanes, source = _LANES if has_vectors else 1, x.at(*row)
            nearest = (
                lang.minimum(first + i, x.shape[3] - lanes) * x.strides[3] for i in range(0, _LANES, lanes)
            )
            parts = [lang.load(source + at, lanes) for at in nearest]
            rest = lang.join(
                [lang.where(first + i < x.shape[3], parts[i // lanes][i % lanes], 0.0) for i in range(_LANES)]
            )
            start = target + (lang.offset(row, s.strides) + first)
            for piece in range(pieces - 1):
                stand_in = lang.clamp(rest, -1.0, 1.0) if piece == 0 else 0.0
                capped = lang.clamp(rest, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16)
                part = rounded(lang.where(lang.fabs(rest) < math.inf, capped, stand_in), "bfloat16")
                lang.store(start + piece * s.pitch, part)
                rest = rest - part
            lang.store(start + (pieces - 1) * s.pitch, rest)

        lang.when(row[2] < lengths.at(row[0])[0], cut_vector)

    @lang.kernel
    def cut_into_pieces(item: NdItem, x: Array, lengths: Array, target: Pointer, s: _Cutting) -> None:
        if item.get_global_id(0) < s.items:
            cut(item.get_global_id(0), x, lengths, target, s)

    return cut_into_pieces


def in_pieces(plan: Plan, x: Tensor, pieces: int, dtype: str, lengths: Tensor | None) -> Tensor:
    """Side by side in each row."""
    steps = [stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1]
    is_aligned = x.aligned and all(n % 8 == 0 and 0 <= n < _LONGEST_STRIDE for n in (x.offset, *steps))
    if pieces == 1 and x.dtype == dtype and x.strides[3] == 1 and is_aligned:
        return x
    pitch = round_up(x.shape[3], DEPTH)
    target, grid = plan.scratch((*x.shape[:3], pieces * pitch), dtype), (*x.shape[:3], pitch // _LANES)
    sizes = _Cutting(math.prod(grid), tuple(map(lang.divisor, grid)), target.strides[:3], pitch)
    arrays = x.array(), (lengths or plan.full_lengths(x.shape[0], x.shape[2])).array()
    kernel = _cutting_kernel(pieces, x.has_vectors(3, _LANES))
    plan.launch_groups(kernel, ceil_div(sizes.items, plan.group_size), *arrays, target, sizes=sizes)
    return target


def tensor_map(x: Tensor, box: Shape) -> TensorMap:
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape[:-1], x.strides, strict=False)]
    return TensorMap(**vars(x.view(x.shape, (*strides, 1))), box=(*box, PANEL), steps=(1,) * 5)


def plain_form(problem: Attention) -> Form:
    q, mask = problem.q, problem.collapsed_mask
    pieces = (1, 1) if q.dtype in HALF_TYPES else (3 if problem.precision in ("float32", "direct") else 2, 2)
    sizes = round_up(q.shape[3], DEPTH), round_up(problem.v.shape[3], 8)
    lanes = 2 if mask and not problem.lengths and mask.has_vectors(3, 2) else 1
    lanes = 0 if mask and mask.shape[3] == 1 else lanes
    scales_first = bool(mask and (mask.dtype != "bool" or problem.hidden != -math.inf))
    return Form(1, 0, *sizes, q.dtype if q.dtype in HALF_TYPES else "bfloat16", *pieces, lanes, scales_first)


def forms_for(problem: Attention) -> list[Form]:
    """For each number of consumers, the longest block that their registers and local memory allow."""
    q, plain = problem.q, plain_form(problem)

    def fits(form: Form) -> bool:
        scores, weights, sums = form.keys // 2, form.keys // 4, form.columns // 2  # an item's registers
        held = scores + form.value_pieces * (weights + sums) + _SPARE_REGISTERS
        stages = 3 if form.keys == 128 else 2  # the longest block is only worth a full ring
        # One `wgmma` must also fit the equal share of registers that items have at launch.
        at_launch = (1 << 16) // (form.group.resident * form.group.items) // 8 * 8
        assembles = sums + _SPARE_REGISTERS < at_launch - 2
        return assembles and held <= form.group.registers[1] and form.rings[0].count >= stages

    lengths = (128, 64, 48, 32)[problem.k.shape[2] <= 64 :]
    candidates = ([plain._replace(consumers=n, keys=keys) for keys in lengths] for n in (1, 2, 3, 4))
    found = [form for forms in candidates for form in list(filter(fits, forms))[:1]]
    return [
        form for form in found if (form.consumers - 1) * WGMMA_ROWS < q.shape[2] * problem.sharing
    ] or found[:1]


def _cycles(problem: Attention, units: int, form: Form, tiling: work.Tiling) -> float:
    """A step lasts as long as one consumer's chain of waits, or as the work of all on a compute unit.

    The numbers are fitted to measurements. The diagonal's blocks count for more, as they hide scores.
    """
    queries, keys, tasks = problem.q.shape[2], problem.k.shape[2], tiling.tiles * tiling.splits
    scoring, weighing = (pieces * (pieces + 1) / 2 / DEPTH for pieces in (form.key_pieces, form.value_pieces))
    multiplying = scoring * form.depth * form.group.wgmma_cycles + weighing * form.keys * form.columns / 2
    chain, share = 900 + multiplying + 9 * form.keys, 100 + 1.2 * multiplying + 2.6 * form.keys
    groups = min(form.group.resident, ceil_div(tasks, units))
    step = max(chain, groups * form.consumers * share) + groups * form.rings[0].size / 400
    seen = min(max(1 - (queries - 1.7 * tiling.queries) / (2 * keys), 0.5), 1) if problem.causal else 1
    steps = ceil_div(tasks, units * groups) * ceil_div(keys, form.keys * tiling.splits) * seen + 1
    return steps * step + (4500 + problem.y.size * tiling.splits / 100 if tiling.splits > 1 else 0)


def choose(problem: Attention, device: DeviceInfo) -> tuple[Form, work.Tiling]:
    options, units = [], device.compute_units
    for form in forms_for(problem):
        whole = work.tiling_for(problem, form.consumers * WGMMA_ROWS, form.keys)
        options += [(form, whole), (form, whole.split(problem, units * form.group.resident))]
    return min(options, key=lambda option: _cycles(problem, units, *option))


def refuse(problem: Attention, device: DeviceInfo) -> str | None:
    q, k, v = problem.q, problem.k, problem.v
    if not device.hopper:
        return "it needs an NVIDIA GPU of compute capability 9.0"
    if q.dtype == "float64" or (q.dtype in HALF_TYPES and not q.dtype == k.dtype == v.dtype):
        return "q must be float32, or of the same 16-bit type as k and v"
    if not (q.size and v.size) or max(math.prod(q.shape[:3]), k.shape[2]) >= NARROW_INDEX_LIMIT:
        return "an operand is empty, or too long for a tensor map"
    if not 1e-30 < problem.scale < 1e30:
        return "the scale must lie between 1e-30 and 1e30"
    if q.dtype == "float32" and q.shape[2] * problem.sharing <= 16:
        return "so few rows do not pay for cutting float32 into pieces"
    if v.shape[3] > 256 or not forms_for(problem):
        return "its heads are too large for the registers or for local memory"
    return None


def launch(plan: Plan, kernel: Kernel, problem: Attention, form: Form, w: Work, operands: Any) -> None:
    groups = min(w.tasks, plan.device.compute_units * form.group.resident)
    is_uneven = problem.causal or problem.window or problem.mask or problem.lengths
    claims = int(bool(is_uneven) and w.tasks > groups and w.keys > form.keys)
    q_bytes = form.own_panels * w.tile_queries * w.members.value * ROW_BYTES
    claimed = plan.counters(1) if claims else plan.table([0], "int32")
    schedule = Schedule(Stages(MOST_STAGES, 0), groups, claims, claimed, q_bytes)
    size, resident = form.group.items, form.group.resident
    plan.launch_groups(kernel, groups, operands, sizes=schedule, size=size, resident=resident)


def plan_attention(problem: Attention, plan: Plan) -> None:
    form, tiling = choose(problem, plan.device)
    q = in_pieces(plan, problem.q, form.key_pieces, form.dtype, None)
    k = in_pieces(plan, problem.k, form.key_pieces, form.dtype, problem.lengths)
    v = in_pieces(plan, problem.v, form.value_pieces, form.dtype, problem.lengths)
    with work.planned_work(plan, problem, tiling, on_gpu=True, pairs=True) as w:
        k, v = (tensor_map(x.pick([None, 0, 1, 2, 3]), (1, 1, 1, form.keys)) for x in (k, v))
        q = tensor_map(work.by_team(q, tiling.members), (1, 1, tiling.queries, tiling.members))
        form = form._replace(chunks=has_chunks(form, w.y))
        launch(plan, attention_kernel(form), problem, form, w, w._replace(q=q, k=k, v=v))
