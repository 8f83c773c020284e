"""Lowers a function to few instructions. LLVM would remove the others, but only after each was printed.

Numba gives a stack slot to each variable that two blocks use, and packs and unpacks a record at each call.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import llvmlite.ir as llvm
from numba.core import analysis, errors, ir, lowering

_WITHOUT_EFFECT = (llvm.InsertValue, llvm.ExtractValue, llvm.CastInstr, llvm.GEPInstr)


class Builder(llvm.IRBuilder):  # type: ignore[misc]
    """It numbers its values, and takes a member straight from the instruction that put it in."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        names = map("v{}".format, itertools.count())
        block.scope = block.function.scope = SimpleNamespace(register=lambda _, deduplicate: next(names))

    def extract_value(self, record: Any, index: Any, name: str = "") -> Any:
        path, source = list(index) if isinstance(index, (list, tuple)) else [index], record
        while isinstance(source, llvm.InsertValue) and len(path) == len(source.indices) == 1:
            if source.indices[0] == path[0]:
                return source.value
            source = source.aggregate
        return super().extract_value(record, index)

    def discard(self) -> None:
        """Frees the code at once. Its cycles would leave that to the collector, which is far slower."""
        for block in self.function.blocks:
            block.instructions.clear()

    def drop_unused(self) -> None:
        code = [instruction for block in self.function.blocks for instruction in block.instructions]
        stack, used = [each for each in code if not isinstance(each, _WITHOUT_EFFECT)], set()
        while stack:
            if id(value := stack.pop()) not in used:
                used.add(id(value))
                if isinstance(value, llvm.PhiInstr):
                    stack += [incoming for incoming, _ in value.incomings]
                elif isinstance(value, llvm.Instruction):
                    stack += value.operands
        for block in self.function.blocks:
            block.instructions[:] = [each for each in block.instructions if id(each) in used]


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
        self._registers: dict[str, Any] = dict.fromkeys(_assigned_once_before_use(self.blocks))

    def setup_function(self, description: Any) -> None:
        super().setup_function(description)
        self.builder = Builder(self.entry_block)
        self.call_helper = self.call_conv.init_call_helper(self.builder)

    def lower(self) -> None:
        super().lower()
        self.builder.discard()

    def post_lower(self) -> None:
        self.builder.drop_unused()

    def lower_block(self, block: Any) -> None:
        try:
            for statement in block.body:
                self.loc = statement.loc
                self.lower_inst(statement)
        except errors.NumbaError as error:
            error.add_context(f"lowering at {self.loc}")
            raise

    def getvar(self, name: str) -> Any:
        if name not in self.varmap:
            with self.builder.goto_entry_block():
                self.varmap[name] = self.builder.alloca(
                    kind := self.context.get_value_type(self.typeof(name))
                )
                self.builder.store(kind(None), self.varmap[name])
        return self.varmap[name]

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._registers:
            self._registers[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def loadvar(self, name: str) -> Any:
        return self._registers[name] if name in self._registers else self.builder.load(self.getvar(name))

    def delvar(self, name: str) -> None:
        """A kernel has nothing to free."""
