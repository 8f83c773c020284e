"""What a graph is lowered to: tasks and foreign calls, on buffers that are known by name.

Sizes, strides and offsets here may be symbolic.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from ..layout import Tensor
from ..scalars.formulas import Scalar
from .nodes import Foreign
from .symbols import Resolver, resolver
from .tasks import Spot, Task


@dataclass(eq=False)
class Work:
    """A task at its place in a program."""

    task: Task
    starts: dict[str, Spot]  # where the task's arrays and variables lie
    title: str
    result: Tensor
    fused: tuple[str, ...] = ()

    @property
    def buffers(self) -> list[str]:
        return [buffer for buffer, _ in self.starts.values()]


@dataclass(eq=False)
class Call:
    node: Foreign
    operands: list[Tensor]
    results: list[Tensor]

    @property
    def buffers(self) -> list[str]:
        return [tensor.buffer for tensor in (*self.operands, *self.results)]

    @functools.cached_property
    def resolve(self) -> Resolver:
        """Gives its operands and its node's target."""
        return resolver((self.operands, self.node.target))


@dataclass
class Lowered:
    steps: list[Work | Call] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)  # the index of each one's buffer
    contents: dict[str, str] = field(default_factory=dict)  # the names of what the constant ones hold
    outputs: list[Tensor | None] = field(default_factory=list)  # None for one that went to an input
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, of the buffers that have to be allocated
    saved: set[str] = field(default_factory=set)  # the buffers that saved outputs lie in
    makers: dict[str, list[Work]] = field(
        default_factory=dict
    )  # of constants, whose names say what they hold
    variables: dict[str, tuple[Scalar, str, str]] = field(default_factory=dict)  # its type, and the real
