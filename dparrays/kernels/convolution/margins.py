"""Which cells of x stand at the places that a convolution's windows read, inside x and around it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...layout import Tensor
from ...problems import Convolution
from ..blocks.padding import places_read

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_PLACES = 64  # around x along one axis, since every spatial tile looks at each


class Stretch(NamedTuple):
    """Adjacent cells along an axis of x. Each stands at the place of its own index plus `shift`."""

    start: int
    stop: int
    shift: int = 0


Stretches = tuple[list[Stretch], ...]  # along d, h and w


def source_cells(places: NDArray[np.int64], size: int, border: str) -> NDArray[np.int64]:
    """Which cell of an axis stands at each place, however far outside."""
    if border == "wrap":
        return places % size
    if border == "edge":
        return places.clip(0, size - 1)
    period = 2 * size if border == "symmetric" else max(2 * size - 2, 1)
    turned = places % period
    return np.where(turned < size, turned, period - turned - (border == "symmetric"))


def _margins(conv: Convolution, axis: int) -> tuple[range, range]:
    """The places before and after x."""
    read = places_read(conv.windows[axis], conv.padding[axis], conv.y.shape[2 + axis])
    return range(read.start, 0), range(conv.x.shape[2 + axis], read.stop)


def has_thin_margins(conv: Convolution) -> bool:
    return all(sum(map(len, _margins(conv, axis))) <= _MOST_PLACES for axis in range(3))


def within(image: Tensor) -> Stretches:
    return tuple([Stretch(0, size)] for size in image.shape[2:])


def stretches(conv: Convolution) -> Stretches:
    """x itself, and unless the border is zeros, one cell for each place around it."""
    axes = within(conv.x)
    for axis, found in enumerate(axes if conv.border != "zeros" else ()):
        places = np.array([place for margin in _margins(conv, axis) for place in margin], np.int64)
        cells = source_cells(places, conv.x.shape[2 + axis], conv.border)
        found += map(Stretch, cells.tolist(), (cells + 1).tolist(), (places - cells).tolist())
    return axes


def covered_stretches(conv: Convolution) -> Stretches:
    """Only what windows cover. Winograd's transforms would mix the rest into results, however large it is."""
    axes = []
    for whole, window, padding, outputs in zip(
        stretches(conv), conv.windows, conv.padding, conv.y.shape[2:], strict=True
    ):
        reads = [places_read(window, padding, outputs)]
        if outputs * window.down_stride < window.dilation:  # one tap's inputs end before the next one's begin
            starts = range(padding - (window.reach - 1), padding + 1, window.dilation)
            reads = [places_read(window._replace(size=1), start, outputs) for start in starts]
        cuts = (
            Stretch(max(a, r.start - shift), min(b, r.stop - shift), shift)
            for a, b, shift in whole
            for r in reads
        )
        axes.append([cut for cut in cuts if cut.start < cut.stop] or [Stretch(0, 0)])
    return tuple(axes)
