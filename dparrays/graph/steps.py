"""What a graph is lowered to: launches and foreign calls, on buffers that are known by name."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..layout import Tensor
from ..planning.plan import Launch, Variable
from ..scalars.formulas import Scalar
from .nodes import Foreign

Spot = tuple[str, int]  # a buffer and a byte offset, or a variable and zero


def spot(tensor: Tensor) -> Spot:
    return tensor.buffer, tensor.offset * tensor.itemsize


class Placed(NamedTuple):
    launch: Launch
    spots: list[Spot]  # of its tensors and variables

    @classmethod
    def of(cls, launch: Launch, starts: Mapping[str, Spot]) -> Placed:
        """`starts` says where the buffers lie that the launch knows by other names."""
        spots = []
        for leaf in launch.leaves:
            if isinstance(leaf, (Tensor, Variable)):
                name, skip = spot(leaf) if isinstance(leaf, Tensor) else (leaf.name, 0)
                buffer, start = starts.get(name, (name, 0))
                spots.append((buffer, start + skip))
        return cls(launch, spots)


@dataclass(eq=False)
class Launches:
    """Those of one node."""

    title: str
    kernel: str
    placed: list[Placed]
    fused: tuple[str, ...] = ()

    @property
    def buffers(self) -> set[str]:
        return {name for each in self.placed for name, _ in each.spots}


@dataclass(eq=False)
class Call:
    node: Foreign
    operands: list[Tensor]
    results: list[Tensor]

    @property
    def buffers(self) -> set[str]:
        return {tensor.buffer for tensor in (*self.operands, *self.results)}


@dataclass
class Lowered:
    steps: list[Launches | Call] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor | None] = field(default_factory=list)  # None for one that went to an input
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, of the buffers that have to be allocated
    saved: set[str] = field(default_factory=set)  # the buffers that saved outputs lie in
    makers: dict[str, Launches] = field(default_factory=dict)  # of constants, whose names say what they hold
    variables: dict[Variable, tuple[Scalar, str, str]] = field(default_factory=dict)  # its type, and the real
    tables: bytearray = field(default_factory=bytearray)
    counter_bytes: int = 0


def digest(launches: Sequence[Launch], *facts: Iterable[object]) -> str:
    """Equal for launches that do the same to the same `facts`."""
    numbers = [[leaf for leaf in each.leaves if not isinstance(leaf, Tensor)] for each in launches]
    text = repr(([(each.signature, each.groups) for each in launches], numbers, *facts))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
