"""Keeps a kernel's records out of stack slots.

Numba gives a slot to each variable that two blocks use, and loads all of it to read one field. LLVM would
undo that, but slowly.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from numba.core import analysis, ir, lowering, types

from .types import StructType


def _assigned_once_before_use(blocks: dict[int, Any]) -> set[str]:
    """Blocks are lowered in the order of their labels."""
    homes = defaultdict(list)
    for label, block in blocks.items():
        for assignment in block.find_insts(ir.Assign):
            homes[assignment.target.name].append(label)
    names = {name for name, labels in homes.items() if len(labels) == 1}
    dominators = analysis.compute_cfg_from_blocks(blocks).dominators()
    for label, read in analysis.compute_use_defs(blocks).usemap.items():
        before = {other for other in dominators.get(label, ()) if other < label}
        names -= {name for name in read & names if homes[name][0] not in before}
    return names


class Lower(lowering.Lower):  # type: ignore[misc]
    def init(self) -> None:
        super().init()
        self._records: dict[str, Any] = {
            name: None
            for name in _assigned_once_before_use(self.blocks)
            if isinstance(self.typeof(name), (types.BaseTuple, StructType))
        }

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._records:
            self._records[name] = value
        else:
            super().storevar(value, name, argidx)

    def loadvar(self, name: str) -> Any:
        return self._records[name] if name in self._records else super().loadvar(name)

    def delvar(self, name: str) -> None:
        """A kernel has nothing to free."""
