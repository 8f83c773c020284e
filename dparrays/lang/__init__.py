"""All that a kernel body may call. It imports no compiler: backends give these names meaning."""

from .control import blocks_in, branch, clamp, inside, maximum, minimum, offset, repeat, unravel, when, where
from .functions import Item, Kernel, device_func, kernel, unrolled
from .lanes import interleave, join, lane_sum, lanes_between, shuffle, splat, transpose
from .maths import builtin, fabs, fast_divide, fast_exp, fma, sqrt
from .memory import load, private_array, store
from .values import Number, Pointer, Vec

__all__ = [
    "Item", "Kernel", "Number", "Pointer", "Vec", "blocks_in", "branch", "builtin", "clamp", "device_func",
    "fabs", "fast_divide", "fast_exp", "fma", "inside", "interleave", "join", "kernel", "lane_sum",
    "lanes_between", "load", "maximum", "minimum", "offset", "private_array", "repeat", "shuffle", "splat",
    "sqrt", "store", "transpose", "unravel", "unrolled", "when", "where",
]  # fmt: skip
