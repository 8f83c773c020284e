"""A program that makes PyTorch's calls between its launches, on tensors that view its memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from ...backends import pool
from ...backends.place import Memory
from ...dtypes import torch_type
from ...graph.builder import Graph
from ...graph.program import ARENA, SAVED, Program, Stage
from ...graph.steps import Call, Launches
from ...graph.views import same_layout
from ...layout import Shape, Tensor
from ..running import pause_openmp


def _view(block: torch.Tensor, start: int, x: Tensor) -> torch.Tensor:
    return block.view(torch_type(x.dtype)).as_strided(x.shape, x.strides, start // x.itemsize + x.offset)


def _new_tensor(device: torch.device, shape: Shape, strides: Shape, dtype: str) -> Memory:
    if device.type == "cpu":
        return pool.host_tensor(shape, strides, dtype)
    tensor = torch.empty_strided(shape, strides, dtype=torch_type(dtype), device=device)
    return tensor, tensor.data_ptr()


class TorchProgram(Program):
    def __init__(self, graph: Graph, device: torch.device, unaligned: Collection[int]) -> None:
        super().__init__(graph, functools.partial(_new_tensor, device), unaligned)
        self.device = device

    def allocate(self, size: int) -> Memory:
        """As a tensor of bytes."""
        memory, address = super().allocate(size)
        return memory if isinstance(memory, torch.Tensor) else torch.from_numpy(
            np.asarray(memory)[:size]
        ), address

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], floats: Sequence[float] = ()) -> list[Any]:
        outputs = super().run(arrays, addresses, floats)
        for i, y in enumerate(self.lowered.outputs if self.saved_bytes else ()):
            if y and self.outputs[i] == SAVED:
                outputs[i] = _view(outputs[i], self.offsets[y.buffer][1], y)
        return outputs

    def bind_launches(self, steps: Sequence[Launches]) -> Stage:
        launch = super().bind_launches(steps)
        if self.place.info.kind != "cpu":
            return launch
        elements = sum(
            tensor.size for step in steps for each in step.placed for tensor in each.launch.tensors
        )

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            pause_openmp(elements)
            launch(addresses, arrays)

        return stage

    def bind_call(self, step: Call) -> Stage:
        viewers, call = [self._viewer(x) for x in step.operands], step.node.call
        ours = [i for i, x in enumerate(step.operands) if x.buffer in self.lowered.sizes]
        results = [(self.slots[y.buffer], y) for y in step.results]

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            operands = [view(arrays) for view in viewers]
            borrowed = {operands[i].untyped_storage().data_ptr() for i in ours}
            for (slot, wanted), y in zip(results, call(operands), strict=True):
                if y is None:  # where its shape rule has an empty tensor
                    continue
                fits = (
                    y.stride() == wanted.strides or y.shape != wanted.shape or same_layout(wanted, y.stride())
                )
                if not fits or y.is_neg() or y.data_ptr() & 15 or y.untyped_storage().data_ptr() in borrowed:
                    y = y.new_empty_strided(y.shape, wanted.strides).copy_(y)
                arrays[slot], addresses[slot] = y, y.data_ptr()

        return stage

    def _viewer(self, x: Tensor) -> Callable[[list[Any]], torch.Tensor]:
        if not x.size:
            return lambda _: torch.empty(x.shape, dtype=torch_type(x.dtype), device=self.device)
        slot, skip = self.slot((x.buffer, 0))
        if slot in (ARENA, SAVED):
            return lambda arrays: _view(arrays[slot], skip, x)

        def view(arrays: list[Any]) -> torch.Tensor:
            base: torch.Tensor = arrays[slot]
            if base is None or (not x.offset and base.shape == x.shape and base.stride() == x.strides):
                return base
            return base.as_strided(x.shape, x.strides, base.storage_offset() + x.offset)

        return view
