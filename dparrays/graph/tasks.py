"""What a node asks of the kernels, apart from where its arrays lie. Each distinct task is planned once."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.place import Memory, Place, Spec
from ..dtypes import itemsize
from ..kernels.blocks.copy import plan_copy
from ..kernels.blocks.fused import POSITIONS, Fused
from ..kernels.elementwise import IMPLEMENTATIONS
from ..layout import Shape, Tensor
from ..ops.declaration import Declaration
from ..planning import selector
from ..planning.deferral import deferred
from ..planning.launch import Launch, Variable
from ..planning.plan import ALIGNMENT, SCRATCH, Plan, round_up
from ..runtime import operation
from ..scalars.formulas import Formula, Loops
from .replay import Replays
from .symbols import Resolver, resolver, sizes_in
from .views import same_layout

Spot = tuple[str, int]  # a buffer and a byte offset, or a variable and zero
Placed = tuple[Launch, list[Spot]]  # with those of its tensors and variables, by the task's own names

_uploading = threading.Lock()


class Operand(NamedTuple):
    """Or a result."""

    name: str
    dtype: str
    shape: Shape
    strides: Shape
    is_skewed: bool  # if set, it does not start on a multiple of 16 bytes
    is_frozen: bool
    position: int | None  # of the first element, in a view of POSITIONS

    @classmethod
    def of(cls, name: str, x: Tensor, is_frozen: bool = False) -> Operand:
        if x.buffer == POSITIONS:
            return cls(name, x.dtype, x.shape, x.strides, False, False, x.offset)
        is_skewed = not x.aligned or deferred(bool, x.offset * x.itemsize % 16)
        return cls(name, x.dtype, x.shape, x.strides, is_skewed, is_frozen, None)

    def tensor(self) -> Tensor:
        buffer = self.name if self.position is None else POSITIONS
        return Tensor(buffer, self.dtype, self.shape, self.strides, self.position or 0, not self.is_skewed)


class Expression(NamedTuple):
    """The recipe of an element-wise task, whose options are its parameters and whose results come last."""

    formula: Formula
    real: str
    loops: Loops


class Task:
    def __init__(
        self, recipe: Declaration[..., Any] | Expression, operands: Sequence[Operand], options: Sequence[Any]
    ) -> None:
        self.recipe, self.numbers = recipe, (operands, tuple(options))
        self.key = recipe, repr(self.numbers)  # which tells -0.0 from 0.0, and 2 from 2.0
        self._replays = Replays()

    @functools.cached_property
    def places(self) -> list[int]:
        """Those of its symbolic sizes on the tape."""
        return list(dict.fromkeys([size.place for size in sizes_in(self.numbers)]))

    @functools.cached_property
    def _outline(self) -> object:
        """Its key with its symbols numbered afresh, so that a model's stages share their plans."""
        names = {f"size{place}": f"size{at}" for at, place in enumerate(self.places)}
        return self.recipe, re.sub(r"\bsize\d+", lambda name: names.get(name[0], name[0]), self.key[1])

    @functools.cached_property
    def resolve(self) -> Resolver:
        return resolver(self.numbers)

    def plan(self, values: Sequence[Any], place: Place, on_host: bool, context: object) -> Planned:
        """At these `values` of the tape. `context` is all else that a plan depends on, and never changes."""

        def plan_at(sizes: Sequence[Any]) -> Planned:
            operands, options = self.resolve(dict(zip(self.places, sizes, strict=True)))  # type: ignore[arg-type]
            if isinstance(self.recipe, Expression):
                return _plan_expression(self.recipe, operands, options, place)
            return _plan_operation(self.recipe, operands, options, None if on_host else place)

        sizes = [values[at] for at in self.places]
        planned: Planned | None = operation.find_program(key := (self._outline, context, *sizes))
        return planned or operation.keep_program(key, self._replays.plan(plan_at, sizes))


class Planned:
    """A task's launches for one set of sizes."""

    def __init__(self, plan: Plan, kernel: str, launches: list[Placed], operands: Sequence[Operand]) -> None:
        self.launches, self.elements = launches, sum([math.prod(x.shape) for x in operands])
        self.packings = {packing.packed.buffer: packing for packing in plan.packings}
        self.kernel, self.tables, self.open_tables = kernel, plan.tables, plan.open_tables
        self.names = frozenset([name for _, spots in launches for name, _ in spots])
        self.needs = self.names, *[packing.key for packing in plan.packings]  # which decide its constants
        self.scratch_bytes = plan.scratch_bytes
        self.counter_bytes = round_up(4 * plan.counter_count, ALIGNMENT)
        self.uploaded: Memory = None, 0  # its tables

    def packing_launches(self, name: str) -> list[Placed]:
        return [_placed(each, {}) for each in self.packings[name].launches]


def upload_tables(place: Place, plans: Iterable[Planned]) -> None:
    """All that are not there yet, in one piece: on a GPU, an upload takes as long as planning does."""
    with _uploading:
        if new := [planned for planned in dict.fromkeys(plans) if planned.tables and not planned.uploaded[1]]:
            joined = bytearray().join([planned.tables for planned in new])
            owner, address = place.upload_lasting(np.frombuffer(joined, np.uint8))
            for planned in new:
                planned.uploaded, address = (owner, address), address + len(planned.tables)


def _placed(launch: Launch, moved: Mapping[str, Spot]) -> Placed:
    spots = []
    for leaf in map(launch.leaves.__getitem__, launch.form.varying):
        if type(leaf) is Variable:
            spots.append((leaf.name, 0))
        else:
            name, start = moved.get(leaf.buffer) or (leaf.buffer, 0)
            spots.append((name, start + leaf.offset * itemsize(leaf.dtype)))
    return launch, spots


@contextlib.contextmanager
def _forced_among(kernels: Sequence[selector.Implementation]) -> Iterator[None]:
    """`use_kernel` holds for those of a graph's operations that have such a kernel."""
    state, forced = selector.thread_state, selector.thread_state.forced
    state.forced = forced if forced and any(k.answers_to(forced) for k in kernels) else None
    try:
        yield
    finally:
        state.forced = forced


def _plan_expression(
    recipe: Expression, operands: Sequence[Operand], parameters: tuple[Any, ...], place: Place
) -> Planned:
    tensors, count = [x.tensor() for x in operands], sum(step.name == "result" for step in recipe.formula)
    problem = Fused(recipe.formula, parameters, tensors[:-count], tensors[-count:], recipe.loops)
    plan = Plan(place.allowed_part(), recipe.real)
    with _forced_among(IMPLEMENTATIONS):
        kernel = selector.choose("element-wise", IMPLEMENTATIONS, problem, plan.device)
    if tensors[-1].size:
        kernel.fill(problem, plan)
    return Planned(plan, kernel.name, [_placed(each, {}) for each in plan.launches], operands)


def _plan_operation(
    declaration: Declaration[..., Any],
    operands: Sequence[Operand],
    options: tuple[Any, ...],
    place: Place | None,
) -> Planned:
    given = {x.name: x for x in operands}
    specs = [
        (x := given.get(name))
        and Spec(x.dtype, x.shape, x.strides, place, not x.is_skewed, frozen=x.is_frozen)
        for name in declaration.operands
    ]
    with _forced_among(declaration.operation.implementations):
        call, kernel = declaration.operation.plan(specs, options)
    if any(packing.source in call.staged for packing in call.plan.packings):
        return _plan_operation(declaration, [x._replace(is_frozen=False) for x in operands], options, place)
    for name, (result, _) in call.results.items():
        if result.dtype != given[name].dtype or not same_layout(result, given[name].strides):
            raise ValueError(
                f"{declaration.name} would not give its {name} the type and strides of its shape rule"
            )
    plan, first, moved = call.plan, len(call.plan.launches), {}
    for name, (staged, _) in call.staged.items():  # kernels read them in another type, from scratch memory
        plan_copy(plan, given[name].tensor(), staged.but(buffer=f"staged {name}"))
    for name, (staged, _) in call.staged.items():
        moved[name] = SCRATCH, plan.scratch_bytes
        plan.scratch_bytes += round_up(staged.size * staged.itemsize, ALIGNMENT)
    placed = [
        _placed(each, {f"staged {name}": spot for name, spot in moved.items()})
        for each in plan.launches[first:]
    ]
    return Planned(plan, kernel, placed + [_placed(each, moved) for each in plan.launches[:first]], operands)
