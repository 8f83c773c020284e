"""All that a kernel may say. It loads no compiler: backends give these names meaning."""

from .arrays import Array
from .atomics import AtomicRef, atomic_fence
from .control import (
    Divisor,
    blocks_in,
    branch,
    clamp,
    div_mod,
    divisor,
    inside,
    larger,
    maximum,
    minimum,
    offset,
    repeat,
    smaller,
    unravel,
    when,
    where,
)
from .functions import Kernel, device_func, kernel, unrolled
from .groups import (
    barrier,
    carve,
    group_barrier,
    index_type,
    local_memory,
    sub_group_max,
    sub_group_min,
    sub_group_rank,
    sub_group_reduce,
    sub_group_shuffle,
    sub_group_size,
    sub_group_sum,
)
from .items import Group, Item, NdItem
from .lanes import (
    every_nth,
    interleave,
    join,
    lane_max,
    lane_min,
    lane_reduce,
    lane_sum,
    lanes_between,
    shuffle,
    splat,
    transpose,
)
from .maths import builtin, fabs, fast_divide, fast_erfc, fast_exp, fma, sqrt
from .memory import atomic_add, atomic_load, atomic_max, load, load_between, private_array, store
from .orders import AddressSpace, MemoryOrder, MemoryScope
from .ranges import NdRange, Range
from .records import Records
from .storage import LocalAccessor, PrivateArray
from .values import Number, Pointer, Vec
