"""How a matrix product's tasks get each K block of a panel of B.

B is packed beforehand, or else each task packs its own blocks in its core's cache. An int8 B is never kept
in another form, so the tasks widen it. To 16-bit pairs, that takes 22 vector operations for 64 weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..... import language as lang
from .....language import Array, Pointer, typed
from .....language._hardware import load_masked, prefetch
from .....layout import Tensor
from .....planning.plan import Plan, ceil_div, round_up
from .....problems import INT8_BLOCK
from ...copy import parameter
from ...loops import Values, iterate
from . import pairs
from .kernel import B, Microkernel, StreamedB, load_row, store_row
from .packing import pack_matrices, panel_packer
from .schedule import KC

_LARGEST_INT8 = 127.0


class Source(NamedTuple):
    """What a kernel is compiled for."""

    order: str  # "packed", or else that of the matrices: "straight" for adjacent columns, or "transposed"
    blocks: str = ""  # of an int8 B, along "k" or the "columns"
    is_direct: bool = False  # whether int8 blocks become pairs, with no floats in between

    @property
    def is_streamed(self) -> bool:
        """Whether what the next tasks read is one run, for the microkernel to prefetch."""
        return self.order == "packed" or (self.is_direct and self.order == "transposed")


class Weights(NamedTuple):
    panels: Array  # (group, panel, 1, k, NR); or if the tasks pack, (worker, 1, 1, a K block, NR)
    matrices: Any  # (group, k, column), or () if the panels are all that is needed
    scales: Any  # of int8 matrices, (k, column) with one of these counting blocks; or ()
    bias: Array  # (group, column)
    depth: int
    kc: int


def choose_source(b: Tensor, scales: Tensor | None, shape: Microkernel, packs: bool) -> Source:
    order = "packed" if not packs else "straight" if b.strides[2] == 1 else "transposed"
    if not scales:
        return Source(order)
    along_k = scales.shape == (ceil_div(b.shape[1], INT8_BLOCK), b.shape[2])
    suits = order == "transposed" and b.shape[1] % 4 == 0 if along_k else order == "straight"
    return Source(order, "k" if along_k else "columns", shape.has_pairs and suits)


def plan_weights(
    plan: Plan, b: Tensor, scales: Tensor | None, bias: Tensor | None, shape: Microkernel, packers: int
) -> Weights:
    """So many workers pack B as they go. With none, it is packed beforehand."""
    groups, depth, columns = b.shape
    biases = parameter(plan, bias, columns).view((groups, columns), (columns if bias else 0, 1)).array()
    kc = pairs.k_block(depth) if shape.has_pairs else ceil_div(depth, ceil_div(depth, KC))
    kc = round_up(kc, INT8_BLOCK) if scales else kc
    if packers:
        panels = plan.scratch((packers, 1, 1, round_up(kc, plan.lanes) + shape.has_pairs, shape.nr)).array()
    else:
        panels = pack_matrices(plan, b, shape.vectors, shape.has_pairs)
    matrices = b.array() if packers or shape.has_pairs else ()
    return Weights(panels, matrices, scales.array() if scales else (), biases, depth, kc)


def element_reader(source: Source) -> Callable[[Weights, int, int, int], lang.Vec]:
    @lang.unrolled
    def element(b: Weights, group: int, k: int, column: int) -> lang.Vec:
        value: lang.Vec = b.matrices.at(group, k, column)[0]
        at = (k // INT8_BLOCK, column) if source.blocks == "k" else (k, column // INT8_BLOCK)
        return value * b.scales.at(*at)[0] if source.blocks else value

    return element


def _scale_lister(nr: int) -> Callable[..., None]:
    @lang.device_func
    def list_scales(b: Weights, k: int, depth: int, first: int, listed: Pointer) -> None:
        """Of blocks along k, as [block][NR]. Columns past the last repeat it."""
        for column in range(nr):
            scales = b.scales.at(k // INT8_BLOCK, min(first + column, b.scales.shape[1] - 1))
            for block in range(lang.blocks_in(depth, INT8_BLOCK)):
                listed[block * nr + column] = scales[block * b.scales.strides[0]]

    return list_scales


def _block_packer(shape: Microkernel, source: Source) -> Callable[..., None]:
    """`pack(b, group, k, depth, first_column, panel)` goes by way of floats."""
    vectors, lanes, nr, blocks, has_pairs = (
        shape.vectors,
        shape.lanes,
        shape.nr,
        source.blocks,
        shape.has_pairs,
    )
    pack_panel, round_panel = (
        panel_packer(shape, source.order == "transposed"),
        pairs.panel_rounder(vectors, lanes),
    )
    list_scales, room = _scale_lister(nr), ceil_div(KC, INT8_BLOCK) * nr
    along_k, is_int8 = blocks == "k", bool(blocks)

    @lang.unrolled
    def scale_row(b: Weights, k: int, i: int, first: int, listed: Pointer, panel: Pointer) -> None:
        if along_k:
            factors = load_row(listed + i // INT8_BLOCK * nr, vectors, lanes)
        else:
            columns = (lang.minimum(first + at, b.matrices.shape[2] - 1) for at in range(0, nr, lanes))
            factors = tuple(b.scales.at(k + i, column // INT8_BLOCK)[0] for column in columns)
        row = load_row(panel + i * nr, vectors, lanes)
        store_row(panel + i * nr, [v * factor for v, factor in zip(row, factors, strict=True)])

    @lang.device_func
    def pack_block(b: Weights, group: int, k: int, depth: int, first: int, panel: Pointer) -> None:
        matrices = b.matrices
        pack_panel(
            matrices.at(group, k, first), matrices.strides[1:], depth, matrices.shape[2] - first, panel
        )
        if is_int8:
            listed = lang.private_array(room)
            if along_k:
                list_scales(b, k, depth, first, listed)
            for i in range(depth):
                scale_row(b, k, i, first, listed, panel)
        if has_pairs:
            round_panel(panel, depth, panel)

    return pack_block


def _transposing_widener(shape: Microkernel) -> Callable[..., None]:
    """The same for blocks along k, to pairs. Its scales bound a column's length, so it is read once."""
    lanes, nr = shape.lanes, shape.nr
    list_scales, room = _scale_lister(nr), ceil_div(KC, INT8_BLOCK) * nr
    length_of_a_block = _LARGEST_INT8 * math.sqrt(INT8_BLOCK)

    @lang.unrolled
    def join_scales(listed: Pointer, blocks: int) -> lang.Vec:
        """Gives the scale of the whole K block, and leaves each block's factor in the list."""

        def own(block: int) -> lang.Vec:
            return lang.load(listed + block * nr, lanes)

        least, zero = lang.splat(pairs.SMALLEST_SCALE, lanes), lang.splat(0.0, lanes)
        (top,) = iterate(0, blocks, (least,), lambda so_far, i: (lang.maximum(so_far[0], own(i)),))
        inverse = 1.0 / top

        def add_square(so_far: Values, block: int) -> Values:
            relative = own(block) * inverse
            return (lang.fma(relative, relative, so_far[0]),)

        (squares,) = iterate(0, blocks, (zero,), add_square)
        scale = top * lang.sqrt(squares) * (length_of_a_block / pairs.B_LENGTH)
        scale = lang.maximum(scale, pairs.SMALLEST_SCALE)
        factor = 1.0 / scale
        lang.repeat(0, blocks, lambda i: lang.store(listed + i * nr, own(i) * factor))
        return pairs.unless_huge(scale)

    @lang.unrolled
    def widen_square(matrices: Array, k: int, first: int, factors: Pointer, target: Pointer) -> None:
        """Transposes four k at a time, as the bytes of an int32."""
        columns = (lang.minimum(first + i, matrices.shape[2] - 1) for i in range(lanes))
        wanted = lang.lanes_between(0, (matrices.shape[1] - k) // 4, lanes)
        lines = [
            load_masked(lang.carve(matrices.at(0, k, column), 0, "float32"), wanted) for column in columns
        ]
        factor = lang.load(factors, lanes) * 2.0**-24
        for i, line in enumerate(lang.transpose(lines)):
            bits = typed.reinterpreted(line, "int32")
            tops = ((bits << shift) & -(1 << 24) for shift in (24, 16, 8, 0))
            a, b, c, d = (pairs.rounded(typed.cast(top, "float32"), factor) for top in tops)
            lang.store(target + 2 * i * nr, pairs.as_words(a, b))
            lang.store(target + (2 * i + 1) * nr, pairs.as_words(c, d))

    @lang.device_func
    def widen_block(b: Weights, group: int, k: int, depth: int, first: int, panel: Pointer) -> None:
        listed = lang.private_array(room)
        list_scales(b, k, depth, first, listed)
        for left in range(0, nr, lanes):
            scale = join_scales(listed + left, lang.blocks_in(depth, INT8_BLOCK))
            for i in range(0, depth, 4 * lanes):
                factors = listed + (i // INT8_BLOCK * nr + left)
                widen_square(b.matrices, k + i, first + left, factors, panel + (i // 2 * nr + left))
            lang.store(panel + (depth // 2 * nr + left), scale)

    return widen_block


def _straight_widener(shape: Microkernel) -> Callable[..., None]:
    """Likewise for blocks of columns, which then share their scale."""
    lanes, nr = shape.lanes, shape.nr
    room = (ceil_div(nr, INT8_BLOCK) + 1) * KC  # for each block, the factor of each k, and then the scale

    @lang.unrolled
    def join_scales(listed: Pointer, depth: int) -> None:
        scale = lang.maximum(pairs.scale_of_block(listed, depth), pairs.SMALLEST_SCALE) * _LARGEST_INT8
        factor = 1.0 / scale

        def divide(vector: int) -> None:
            lang.store(listed + vector * lanes, lang.load(listed + vector * lanes, lanes) * factor)

        lang.repeat(0, lang.blocks_in(depth, lanes), divide)
        listed[depth] = pairs.unless_huge(scale)

    @lang.unrolled
    def widen_rows(matrices: Array, k: int, depth: int, first: int, listed: Pointer, panel: Pointer) -> None:
        columns = [first + at for at in range(0, nr, lanes)]
        blocks = (lang.minimum(column, matrices.shape[2] - 1) // INT8_BLOCK for column in columns)
        factors = [listed + (block - first // INT8_BLOCK) * KC for block in blocks]

        def row(i: int) -> list[lang.Vec]:
            start = matrices.at(0, k + i)
            prefetch(start + (first + nr))
            values = (lang.load(start + column, lanes, matrices.shape[2] - column) for column in columns)
            return [pairs.rounded(value, own[i]) for value, own in zip(values, factors, strict=True)]

        def widen(word: int) -> None:  # an odd block's last high half meets a zero of A
            low, high = row(2 * word), row(lang.minimum(2 * word + 1, depth - 1))
            store_row(panel + word * nr, list(map(pairs.as_words, low, high)))

        lang.repeat(0, pairs.words(depth), widen)
        store_row(panel + pairs.words(depth) * nr, [lang.splat(own[depth], lanes) for own in factors])

    @lang.device_func
    def widen_block(b: Weights, group: int, k: int, depth: int, first: int, panel: Pointer) -> None:
        listed, start = lang.private_array(room), first // INT8_BLOCK
        for block in range(start, min(lang.blocks_in(first + nr, INT8_BLOCK), b.scales.shape[1])):
            own = listed + (block - start) * KC
            for i in range(depth):
                own[i] = b.scales.at(k + i, block)[0]
            join_scales(own, depth)
        widen_rows(b.matrices, k, depth, first, listed, panel)

    return widen_block


def block_getter(shape: Microkernel, source: Source) -> Callable[..., B]:
    """`get(b, worker, group, panel, k, depth)`."""
    lanes, nr = shape.lanes, shape.nr
    widener = _transposing_widener if source.blocks == "k" else _straight_widener
    pack = widener(shape) if source.is_direct else _block_packer(shape, source)

    @lang.unrolled
    def packed_block(b: Weights, worker: int, group: int, panel: int, k: int, depth: int) -> B:
        row = pairs.start_in_b(k, b.kc) if shape.has_pairs else k
        return B(b.panels.at(group, panel, 0, row), pitch=lanes, step=nr)

    @lang.unrolled
    def as_b(b: Weights, start: Pointer, panel: int, k: int) -> Any:
        if not source.is_streamed:
            return B(start, pitch=lanes, step=nr)
        following = b.matrices.at(0, 0, (panel + 1) * nr) + k * nr  # this block's share of the next panel
        return StreamedB(start, lanes, nr, lang.carve(following, 0, "int16"))

    @lang.device_func
    def pack_block(b: Weights, worker: int, group: int, panel: int, k: int, depth: int) -> Any:
        pack(b, group, k, depth, panel * nr, b.panels.at(worker))
        return as_b(b, b.panels.at(worker), panel, k)

    return packed_block if source.order == "packed" else pack_block
