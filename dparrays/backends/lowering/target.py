"""What a kernel is compiled for, and the types of LLVM that its values have."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from ...planning.launch import Launch

I32, I64 = ir.IntType(32), ir.IntType(64)
STORAGE = {
    "float16": ir.HalfType(),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "bfloat16": ir.IntType(16),
    "complex64": ir.LiteralStructType([ir.FloatType()] * 2),
    "complex128": ir.LiteralStructType([ir.DoubleType()] * 2),
    "bool": ir.IntType(8),
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
ADDRESS_SPACES = {"private": 0, "global": 1, "local": 3}


class Target(NamedTuple):
    """What "real" and "index" stand for in one kernel."""

    real: str
    index_bits: int
    cpu_only: bool = False  # whether the code may use what only the CPU driver knows
    public: bool = False  # a user's kernel: its vectors may lie anywhere, and the CPU driver may vectorise it
    checks_bounds: bool = False
    over_range: bool = False
    folded: bool = False  # whether each work-group that is started stands for several in turn
    group_size: int = 0  # of a launch over an NdRange

    @classmethod
    def of(cls, launch: Launch) -> Target:
        flags = launch.cpu_only, launch.public, launch.checks_bounds, launch.over_range
        size = launch.group_size if launch.public and not launch.over_range else 0
        return cls(launch.real, launch.index_bits, *flags, bool(launch.most_groups), size)


def vector_type(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def pointer_type(dtype: str, space: str) -> Any:
    # Kernel arguments may not point to half on every device, so halves are addressed as integers.
    element = ir.IntType(16) if dtype == "float16" else STORAGE[dtype]
    return element.as_pointer(ADDRESS_SPACES[space])
