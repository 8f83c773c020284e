"""The kernels of `activate`, `reorder` and a graph's formulas, which are the copy block's."""

from ..blocks.copy.elementwise import IMPLEMENTATIONS

__all__ = ["IMPLEMENTATIONS"]
