"""The kernels of `activate` and `reorder`, which are the copy block's. `fused` has those of graphs."""

from ..blocks.copy.elementwise import IMPLEMENTATIONS

__all__ = ["IMPLEMENTATIONS"]
