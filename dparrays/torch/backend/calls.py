"""A program that makes PyTorch's calls between its launches, on tensors that view its memory."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...backends import pool
from ...backends.place import Memory
from ...dtypes import torch_type
from ...graph.program import Program
from ...graph.schedule import Schedule
from ...graph.steps import Call, Work
from ...graph.symbols import resolved
from ...layout import Shape, Tensor
from ...runtime.executable import Stage
from ..running import pause_openmp
from .operators import run_node

# In a graph, a tensor that only passes between PyTorch's calls. No kernel gets its address.
OPAQUE = Tensor("", "object", (), ())
_guards: Any = torch._C._dynamo.guards


def has_memory(x: torch.Tensor) -> bool:
    """Whether its values lie at its address. Not so with a meta or a zero tensor, or a lazy negation."""
    return torch._C._has_storage(x) and not x.is_neg() and bool(x.data_ptr() or not x.numel())


def copied(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    y = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    if 0 not in strides:
        return y.copy_(x)
    # `copy_` refuses to broadcast its target.
    once = tuple(slice(None if stride else 1) for stride in strides)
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


class Target(NamedTuple):
    """A foreign node's call."""

    node: Node
    operands: tuple[tuple[Node, Operand], ...]  # the sources that are the foreign node's inputs
    others: tuple[tuple[Node, Any], ...]  # and the values of the rest
    results: tuple[tuple[int, Result], ...]  # by their places among all that the call gives


def _storage(x: torch.Tensor | None) -> int | None:
    return None if x is None or not x.numel() else x.untyped_storage()._cdata


def _view(block: torch.Tensor, start: int, x: Tensor) -> torch.Tensor:
    return block.view(torch_type(x.dtype)).as_strided(x.shape, x.strides, start // x.itemsize + x.offset)


def _new_tensor(device: torch.device, shape: Shape, strides: Shape, dtype: str) -> Memory:
    """On a card. A backward pass makes hundreds, and past the dispatcher each takes half the time."""
    if torch._C._cuda_getDevice() == device.index:
        tensor = _guards._empty_strided_cuda(tuple(shape), tuple(strides), torch_type(dtype))
    else:
        tensor = torch.empty_strided(shape, strides, dtype=torch_type(dtype), device=device)
    return tensor, tensor.data_ptr()


class TorchProgram(Program):
    def __init__(self, schedule: Schedule, device: torch.device, values: Sequence[Any]) -> None:
        new: Any = pool.host_tensor if device.type == "cpu" else functools.partial(_new_tensor, device)
        super().__init__(schedule, new, values)
        self.device, homes = device, self.layout.homes
        self.writes = sum(y is None for y in self.lowered.outputs)  # the first outputs, which go to inputs
        self.saved = defaultdict[tuple[torch.dtype, int], list[Any]](list)  # by their type and block
        for i, y in enumerate(self.lowered.outputs if self.lowered.saved else ()):
            if y and y.buffer in homes:
                (block, start), y = homes[y.buffer], resolved(y, values)
                self.saved[torch_type(y.dtype), block].append(
                    (i, tuple(y.shape), tuple(y.strides), start // y.itemsize + y.offset)
                )

    def allocate(self, size: int) -> Memory:
        """As a tensor of bytes."""
        memory, address = super().allocate(size)
        is_tensor = isinstance(memory, torch.Tensor)
        return memory if is_tensor else torch.from_numpy(np.asarray(memory)[:size]), address

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], numbers: Sequence[Any] = ()) -> list[Any]:
        outputs = super().run(arrays, addresses, numbers)
        for (dtype, _), members in self.saved.items():
            block = outputs[members[0][0]].view(dtype)
            for i, shape, strides, start in members:  # autograd would detach each view that it knew of
                outputs[i] = _guards._reinterpret_tensor(block, shape, strides, start)
        return outputs[self.writes :]

    def bind_works(self, works: Sequence[Work]) -> Stage:
        launch = super().bind_works(works)
        if self.place.info.kind != "cpu":
            return launch
        elements = sum([self.plans[work.task].elements for work in works])

        def stage(addresses: list[int], arrays: list[Any]) -> None:
            pause_openmp(elements)
            launch(addresses, arrays)

        return stage

    def bind_call(self, step: Call) -> Stage:
        layouts, (node, sources, others, results) = step.resolve(self.values)
        viewers, name = [*map(self._viewer, layouts)], step.node.name
        slots, given = [self.slots[y.buffer] for y in step.results], dict(others)

        def call(tensors: list[Any]) -> list[Any]:
            arranged = {s: operand.arranged(x) for (s, operand), x in zip(sources, tensors, strict=True)}
            found = run_node(node, (given | arranged).__getitem__)
            flat = [found] if isinstance(found, torch.Tensor) else tree_leaves(found)
            return [result.checked(flat[i], name) for i, result in results]

        # A result must not view memory that we use again. One that is returned must view nothing at all,
        # since the graph has dropped the copies that may have come between.
        is_returned = any(slot in self.outputs for slot in slots)
        is_reused = (is_returned or self.writes or x.buffer in self.lowered.sizes for x in step.operands)
        apart = list(itertools.compress(itertools.count(), is_reused))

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
        (slot, skip), device = self.slot(x.buffer), self.device
        if not x.size:
            return lambda _: torch.empty_strided(x.shape, x.strides, dtype=torch_type(x.dtype), device=device)
        if x.dtype == OPAQUE.dtype:
            return operator.itemgetter(slot)
        if x.buffer in self.layout.homes:
            return lambda arrays: _view(arrays[slot], skip, x)

        def view(arrays: list[Any]) -> torch.Tensor:
            base: torch.Tensor = arrays[slot]
            if not x.offset and base.shape == x.shape and base.stride() == x.strides:
                return base
            return base.as_strided(x.shape, x.strides, base.storage_offset() + x.offset)

        return view
