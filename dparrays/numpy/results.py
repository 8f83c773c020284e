"""Builds each call's result as the traced one was built: its containers, and which arrays share memory."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arrays import Frozen, asnumpy
from ..graph.complexes import PART_TYPES, as_reals, each, interleaved, parts
from ..graph.nodes import Elementwise, dense
from ..graph.views import Permute, Slice, same_layout
from ..layout import Tensor, memory_order
from .arrays import Cell, Traced
from .libraries import is_setting
from .looks import Look, Pick, Through, library_of, viewed
from .masks import Masked, refuse
from .mistakes import refusal
from .objects import native_base, put_together, take_apart
from .offers import unwrapped
from .scalars import TracedFloat
from .tracer import is_array

if TYPE_CHECKING:
    from .tracer import Tracer


class Run(NamedTuple):
    """What one call has to build its result from."""

    values: list[Any]  # that the guard read
    outputs: list[Any]  # of the program
    numbers: list[Any]  # of the tape
    built: dict[int, Any]  # so that what the function returns twice is one object


Builder = Callable[[Run], Any]  # none keeps anything of the trace alive


def builder_of(tracer: Tracer, result: Any) -> tuple[Builder, dict[int, str]]:
    """Adds the outputs that it needs to the graph. With it come the types of those that are complex."""
    planner = _Planner(tracer)
    planner.survey(result)
    return planner.builder(result), planner.complex_outputs


class _Planner:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.origins = tracer, tracer.mirror.origins
        self.parts: dict[int, tuple[list[Any], dict[str, Any]]] = {}  # a container's members and attributes
        self.uses: collections.Counter[int] = collections.Counter()
        self.sharers: collections.Counter[Cell] = collections.Counter()
        self.builders: dict[object, Builder] = {}
        self.complex_outputs: dict[int, str] = {}
        self.hosts = [copy for _, copy in self.origins.values() if type(copy) is np.ndarray]

    def survey(self, thing: Any) -> None:
        self.uses[id(thing)] += 1
        if self.uses[id(thing)] > 1 or id(thing) in self.origins or type(thing) is TracedFloat:
            return
        if type(thing) is Masked:
            refuse(thing, line=thing.line)
        if type(thing) is Traced:
            self.sharers[self.tracer.traced(thing).cell] += 1
        elif isinstance(thing, np.ndarray):
            if any(
                np.may_share_memory(thing, other) and np.shares_memory(thing, other) for other in self.hosts
            ):
                raise refusal("it returns a view of an array that it does not trace; return a copy")
            self.hosts.append(thing)
        elif not is_array(thing) and not is_setting(unwrapped(thing)):
            if not (found := take_apart(thing)):
                kind = self._real_class(thing).__name__
                raise refusal(f"it returns a {kind}; return arrays and numbers, or containers of them")
            members, attributes = self.parts[id(thing)] = found
            for part in (*members, *attributes.values()):
                self.survey(part)

    def _real_class(self, thing: Any) -> type:
        return self.tracer.mirror.real_classes.get(type(thing), type(thing))

    def builder(self, thing: Any) -> Builder:
        if id(thing) not in self.builders:
            self.builders[id(thing)] = _unfinished
            build = self._builder(thing)
            self.builders[id(thing)] = _once(build) if self.uses[id(thing)] > 1 else build
        if self.builders[id(thing)] is _unfinished:
            raise refusal("it returns a container that holds itself; return its members")
        return self.builders[id(thing)]

    def _builder(self, thing: Any) -> Builder:
        if id(thing) in self.origins:
            return _value(self.origins[id(thing)][0])
        if type(thing) is TracedFloat:
            index = thing.scalar.index
            return lambda run: run.numbers[index]
        if type(thing) is Traced:
            return self._array(thing)
        if is_array(thing) and not isinstance(thing, Frozen):  # each call gives a new one
            return self._array(self.tracer.traced(thing))
        if id(thing) not in self.parts:
            setting = unwrapped(thing)
            return lambda _: setting
        members, attributes = self.parts[id(thing)]
        named = {name: self.builder(x) for name, x in attributes.items()}
        return _container(self._real_class(thing), [*map(self.builder, members)], named)

    def _array(self, array: Traced) -> Builder:
        cell, looks, values = array.cell, array.looks, self.tracer.reads.values
        if cell.position is not None and not isinstance(values[cell.position], Frozen):
            whole, library = _value(cell.position), values[cell.position]
        elif self.sharers[cell] > 1:
            if cell not in self.builders:
                self.builders[cell] = self._output(array.whole, cell.layout)
            whole, library = self.builders[cell], next((values[at] for at in self.tracer.reads.arrays), None)
        else:  # nothing else sees its memory, so only its own elements are kept
            whole, looks, library = self._output(array.value, array.layout), (), None
        is_reversed = any(part.step < 0 for x in looks if isinstance(x, Slice) for part in x.ranges)
        if is_reversed and hasattr(library, "permute"):
            raise refusal("it returns a reversed view, which no tensor can be; return its copy()")
        for look in (x for x in looks if isinstance(x, Through) and library is not None):
            if not look.target.function_in(library_of(library)):
                raise refusal(f"it returns a view from numpy.{look.target.name}; return its copy()")
        if array.is_python:
            return lambda run: asnumpy(whole(run)).item()
        if array.is_scalar:
            return lambda run: y[()] if type(y := whole(run)) is np.ndarray else y
        steps = [*map(self._look, looks)]
        return (lambda run: viewed(whole(run), tuple([step(run) for step in steps]))) if looks else whole

    def _look(self, look: Look) -> Builder:
        if not isinstance(look, Pick):
            return lambda _: look
        indices = [index and self._output(index, index.layout) for index in look.indices]
        return lambda run: Pick(tuple(index and index(run) for index in indices))

    def _output(self, value: Any, layout: Tensor) -> Builder:
        graph, order = self.tracer.graph, memory_order(layout)
        wanted, back = dense(layout.dtype, layout.shape, order), (Permute(order).inverse(()),)
        for part in parts(value):
            if isinstance(part.node, Elementwise) and not same_layout(part.layout, wanted.strides):
                part.node.order = order  # which spares a copy
        if is_fetched := not (self.tracer.on_host or self.tracer.lessons.place):  # which keeps only C's order
            value = each(graph.permute, value, order)
            wanted = dense(layout.dtype, value.shape)
        index = graph.output(interleaved(graph, value), as_reals(wanted).strides)
        if layout.dtype in PART_TYPES:
            self.complex_outputs[index] = layout.dtype
        return (
            (lambda run: viewed(run.outputs[index], back)) if is_fetched else lambda run: run.outputs[index]
        )


def _unfinished(_run: Run) -> None:
    """Marks a builder that is being made."""


def _value(position: int) -> Builder:
    return lambda run: run.values[position]


def _once(build: Builder) -> Builder:
    key = id(build)
    return lambda run: run.built[key] if key in run.built else run.built.setdefault(key, build(run))


def _container(kind: Any, members: list[Builder], attributes: dict[str, Builder]) -> Builder:
    base, named = native_base(kind), attributes.items()
    return lambda run: put_together(
        kind, [x(run) for x in members], {name: x(run) for name, x in named}, base
    )
