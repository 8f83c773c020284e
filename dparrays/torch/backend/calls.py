"""A program that makes PyTorch's calls between its launches, on tensors that view its memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...backends import pool
from ...backends.place import Memory
from ...dtypes import torch_type
from ...graph.builder import Graph
from ...graph.program import ARENA, SAVED, Program, Stage
from ...graph.steps import Call, Launches
from ...layout import Shape, Tensor
from ..running import pause_openmp

# In a graph, a tensor that only passes between PyTorch's calls. No kernel gets its address.
OPAQUE = Tensor("", "object", (), ())


def has_memory(x: torch.Tensor) -> bool:
    """Whether its values lie at its address. Not so with a meta or a zero tensor, or a lazy negation."""
    return torch._C._has_storage(x) and not x.is_neg() and bool(x.data_ptr() or not x.numel())


def copied(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    y = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    if 0 not in strides:
        return y.copy_(x)
    once = tuple(
        slice(None if stride else 1) for stride in strides
    )  # `copy_` refuses to broadcast its target
    y[once].copy_(x[once])
    return y


def with_strides(x: torch.Tensor, strides: Shape) -> torch.Tensor:
    if x.stride() == strides:
        return x
    if has_memory(x) and all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, strides)
    return copied(x, strides)


class Operand(NamedTuple):
    """How PyTorch's call expects one."""

    strides: Shape | None  # None to pass it as it comes
    is_aligned: bool = False  # as a new tensor is
    is_private: bool = False  # with a storage of its own

    def arranged(self, x: torch.Tensor) -> torch.Tensor:
        if self.strides is None:
            return x
        if self.is_private or (self.is_aligned and x.data_ptr() & 15):
            return copied(x, self.strides)
        return with_strides(x, self.strides)


class Result(NamedTuple):
    """What the rest of the graph expects of one. PyTorch's tracer is sometimes wrong about them."""

    layout: Tensor | None  # None where anything will do
    device: torch.device | None  # if our kernels read it

    def checked(self, y: Any, name: str) -> Any:
        wanted = self.layout
        if wanted is None or not wanted.size:
            return y
        if y is None or y.shape != wanted.shape:
            if self.device:
                found = None if y is None else tuple(y.shape)
                raise RuntimeError(
                    f"{name} was traced with a result of shape {wanted.shape}, but gave {found}"
                )
            return y
        if self.device:
            if y.dtype is not torch_type(wanted.dtype) or y.device != self.device:
                y = y.to(self.device, torch_type(wanted.dtype))
            if not has_memory(y) or y.data_ptr() & 15:
                return copied(y, wanted.strides)
        return with_strides(y, wanted.strides)


def _storage(x: torch.Tensor | None) -> int | None:
    return None if x is None or not x.numel() else x.untyped_storage()._cdata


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
        slots = [self.slots[y.buffer] for y in step.results]
        # A result must not view memory that we use again. One that is returned must view nothing at all,
        # since the graph has dropped the copies that may have come between.
        is_returned = any(slot in self.outputs for slot in slots)
        apart = [i for i, x in enumerate(step.operands) if is_returned or x.buffer in self.lowered.sizes]

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            operands = [view(arrays) for view in viewers]
            taken = {_storage(operands[i]) for i in apart}
            for slot, y in zip(slots, call(operands), strict=True):
                if taken and (storage := _storage(y)) and storage in taken:
                    y = copied(y, y.stride())
                if is_returned:
                    taken.add(_storage(y))
                arrays[slot], addresses[slot] = y, 0 if y is None else y.data_ptr()

        return stage

    def _viewer(self, x: Tensor) -> Callable[[list[Any]], torch.Tensor]:
        if not x.size:
            return lambda _: torch.empty_strided(
                x.shape, x.strides, dtype=torch_type(x.dtype), device=self.device
            )
        slot, skip = self.slot((x.buffer, 0))
        if x.dtype == OPAQUE.dtype:
            return operator.itemgetter(slot)
        if slot in (ARENA, SAVED):
            return lambda arrays: _view(arrays[slot], skip, x)

        def view(arrays: list[Any]) -> torch.Tensor:
            base: torch.Tensor = arrays[slot]
            if not x.offset and base.shape == x.shape and base.stride() == x.strides:
                return base
            return base.as_strided(x.shape, x.strides, base.storage_offset() + x.offset)

        return view
