"""Joins reductions with the element-wise steps before, between and after them, into one loop nest.

Each node's axes are matched with the nest's, through the views that only move, add or broadcast axes. A node
may lack short axes, which are unrolled, and the row, around whose loops it then stands.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...dtypes import FLOAT_TYPES
from ...scalars.formulas import INNER, ROW, TABLE, Fold, Loops, Steps, cost_of, operations
from ..builder import Graph
from ..nodes import Elementwise, Nest, Node, Reduction, Value, View, real_type
from ..symbols import example
from ..views import Expand, Permute, Reshape
from .fusion import MOST_ARRAYS

Axes = tuple[Any, ...]  # for each of an array's axes, the nest's; None if its size is 1
Read = tuple[Value, Axes]

_FOLDS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_LONGEST_REDUCED, _LONGEST_LACKED = 8, 4  # of short axes. Each size is compiled for itself.
_MOST_STEPS, _MOST_STATES = 320, 24  # once unrolled
_MOST_PASSES, _MOST_REPEATED = 3, 24  # over a row; the cost of the steps that its passes work out again
_LEAST_REUSE = 8
_IN_PLACE = "in place"  # among a value's readers, if it replaces an argument


def _source(x: Value, axes: Axes) -> Read:
    """What it is a view of, as far as its axes stay whole."""
    while isinstance(view := x.node, View):
        (source,), look = view.inputs, view.look
        if isinstance(look, Permute):
            axes = tuple(axes[look.axes.index(axis)] for axis in range(len(axes)))
        elif isinstance(look, Expand):
            kept = axes[len(axes) - len(source.shape) :]
            axes = tuple(None if n == 1 else axis for n, axis in zip(source.shape, kept, strict=True))
        elif isinstance(look, Reshape) and _match(*([n for n in v.shape if n != 1] for v in (source, x))):
            left = [axis for axis in axes if axis is not None]
            axes = tuple(None if n == 1 else left.pop(0) for n in source.shape)
        else:
            break
        x = source
    return x, axes


def _match(first: list[int], second: list[int]) -> bool:
    """Whether they are the same sizes in every call, which takes no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) is int and a == b) for a, b in pairs
    )


class _Member(NamedTuple):
    node: Elementwise | Reduction
    axes: Axes
    reads: tuple[Read, ...]  # a table's last axis is TABLE

    @property
    def reduced(self) -> set[int]:
        axes = self.node.axes if isinstance(self.node, Reduction) else ()
        return {self.axes[axis] for axis in axes} - {None}

    @property
    def made(self) -> Iterator[Read]:
        reduced = self.reduced
        return (
            (y, tuple(None if axis in reduced else axis for axis in self.axes)) for y in self.node.outputs
        )

    def renamed(self, names: Mapping[Any, Any]) -> _Member:
        reads = tuple((x, tuple(names.get(axis, axis) for axis in axes)) for x, axes in self.reads)
        return _Member(self.node, tuple(names.get(axis, axis) for axis in self.axes), reads)


class _Roles(NamedTuple):
    row: set[int]
    inner: set[int]
    short: set[int]


class _Group:
    """Nodes that will run as one, where the last of them stands."""

    def __init__(
        self, members: list[_Member], sizes: dict[int, int], readers: Mapping[Value, set[Any]]
    ) -> None:
        self.members, self.sizes, self.readers, self.is_read = members, sizes, readers, False
        self.made = dict(pair for member in members for pair in member.made)
        self.reads = list(
            dict.fromkeys(x for member in members for x in member.reads if x[0] not in self.made)
        )
        nodes = {member.node for member in members}
        self.stored = [y for y in self.made if not readers[y] <= nodes]
        self.reals = {_real(member.node) for member in members} - {None}
        self.roles = self._choose_roles()

    def _choose_roles(self) -> _Roles | None:
        """With as many short axes as fit."""
        reduced = set().union(*(member.reduced for member in self.members))
        lacked = {axis for axis in self.sizes if any(axis not in member.axes for member in self.members)}
        short = [
            axis
            for axis, n in self.sizes.items()
            if type(n) is int
            and n <= (_LONGEST_REDUCED if axis in reduced else _LONGEST_LACKED * (axis in lacked))
        ]
        short.sort(key=self.sizes.__getitem__)
        for count in range(len(short), -1, -1):
            unrolled = set(short[:count])
            long = [axes for member in self.members if (axes := member.reduced - unrolled)]
            row = long[-1] if long else set()
            roles = _Roles(row, set().union(*(axes for axes in long if axes != row)), unrolled)
            if lacked <= roles.row | roles.inner | unrolled and self._suits(roles):
                return roles
        return None

    def _suits(self, roles: _Roles) -> bool:
        (row, inner, short), levels = roles, defaultdict[Value, int](int)
        steps = states = passes = 0
        costs: list[tuple[int, int]] = []
        for member in self.members:
            node, axes = member.node, set(member.axes)
            if (axes & row and not row <= axes) or (row & member.reduced and axes & inner):
                return False
            if row - axes and sum(_IN_PLACE in self.readers[y] for y in node.outputs) > 1:
                return False  # outside the row's loops, each would need a copy
            level = max((levels[x] for x, _ in member.reads), default=0)
            cells = math.prod(self.sizes[axis] for axis in axes & short)
            own = operations(node.formula) if isinstance(node, Elementwise) else []
            steps += cells * (len(own) or 1)
            if row & axes:
                costs.append((level, sum(map(cost_of, own))))
                is_pass = bool(row & member.reduced) or any(y in self.stored for y in node.outputs)
                passes = max(passes, level + is_pass)
            if row & member.reduced:
                level += 1
                states += math.prod(self.sizes[axis] for axis in axes & short - member.reduced)
            levels |= dict.fromkeys(node.outputs, level)
        repeated = sum(cost * max(passes - level - 1, 0) for level, cost in costs)
        fits = steps <= _MOST_STEPS and states <= _MOST_STATES and repeated <= _MOST_REPEATED
        if len(self.members) == 1 and not short:
            return True
        return fits and passes <= (1 if inner else _MOST_PASSES) and (not inner or self._can_loop(inner, row))

    def _can_loop(self, inner: set[int], row: set[int]) -> bool:
        """Lanes do not run along it, which only suits arrays that are small enough to be rearranged."""
        if len(inner) > 1 or inner & row or any(inner & set(self.made[y]) for y in self.stored):
            return False
        space = math.prod(map(example, self.sizes.values()))
        return all(_LEAST_REUSE * example(x.size) <= space for x, axes in self.reads if inner & set(axes))

    def _names_for(self, earlier: _Group) -> dict[int, int] | None:
        """Which of its axes are this group's."""
        names: dict[Any, Any] = {None: None, TABLE: TABLE}

        def identify(theirs: Axes, ours: Axes) -> bool:
            pairs = dict(zip(theirs, ours, strict=True))
            if any(names[a] != b if a in names else b in names.values() for a, b in pairs.items()):
                return False
            names.update(pairs)
            return True

        for x, axes in self.reads:
            if x.viewed in earlier.made and not (x in earlier.made and identify(earlier.made[x], axes)):
                return None
        for (x, theirs), (other, ours) in itertools.product(earlier.reads, self.reads):
            if x is other:
                identify(theirs, ours)
        for (old, n), (new, m) in itertools.product(earlier.sizes.items(), self.sizes.items()):
            if _match([n], [m]):  # any loop of that length will do
                identify((old,), (new,))
        return names

    def joined_with(self, earlier: _Group) -> _Group | None:
        is_alike = earlier.members[0].node.outputs[0].constant == self.members[0].node.outputs[0].constant
        if earlier.is_read or not is_alike or len(self.reals | earlier.reals) > 1:
            return None
        names = self._names_for(earlier)
        if names is None:
            return None
        sizes = {names.get(axis, axis): n for axis, n in earlier.sizes.items()} | self.sizes
        both = _Group(
            [member.renamed(names) for member in earlier.members] + self.members, sizes, self.readers
        )
        fits = both.roles and any(both.roles) and len(both.reads) + len(both.stored) <= MOST_ARRAYS
        return both if fits else None

    def node(self) -> Node:
        last, steps = self.members[-1].node, Steps()
        if len(self.members) == 1 and isinstance(last, Elementwise):
            return last
        assert self.roles
        row, inner, short = self.roles
        order = sorted(self.sizes, key=lambda axis: (axis in short, axis in inner, axis in row))
        places = {x: steps.input(i, TABLE if TABLE in x[1] else x[0].dtype) for i, x in enumerate(self.reads)}
        for member in self.members:
            node, operands, reduced = member.node, [places[x] for x in member.reads], member.reduced
            if isinstance(node, Reduction):
                unrolled = tuple(at - len(order) for at, axis in enumerate(order) if axis in reduced & short)
                loop = ROW if reduced & row else INNER if reduced & inner else ""
                fold = Fold(_FOLDS.get(node.kind, node.kind), loop, unrolled)
                results = [steps.add("reduce", node.outputs[0].dtype, *operands, detail=fold)]
            else:
                results = steps.splice(node.formula, operands)
            places |= zip(member.made, results, strict=True)
        stored = [(y, self.made[y]) for y in self.stored]
        nest = Nest(
            [x for x, _ in self.reads],
            steps.finish(*map(places.__getitem__, stored)),
            tuple(self.sizes[axis] for axis in order),
            Loops(len(row), len(inner), len(short)),
            [
                tuple(axes.index(a) if a in axes else None for a in order)
                for _, axes in (*self.reads, *stored)
            ],
            next(iter(self.reals), None),
        )
        nest.outputs = self.stored
        for y in nest.outputs:
            y.node = nest
        return nest


def _real(node: Elementwise | Reduction) -> str | None:
    if isinstance(node, Elementwise):
        return node.real
    return real_type(node.inputs[0].dtype) if node.inputs[0].dtype in FLOAT_TYPES else None


def fuse_nests(graph: Graph) -> None:
    readers = defaultdict[Value, set[Any]](set)
    for i, y in enumerate(graph.outputs):
        readers[y.viewed].add(_IN_PLACE if i in graph.overwritten else None)
    for node in graph.nodes:
        for x in () if isinstance(node, View) else node.inputs:
            readers[x.viewed].add(node)
    names, groups = itertools.count(), dict[Node, _Group]()
    reading = defaultdict[Value, list[Node]](list)

    def alone(node: Elementwise | Reduction) -> _Group:
        shape = node.shape if isinstance(node, Elementwise) else node.inputs[0].shape
        axes = tuple(None if n == 1 else next(names) for n in shape)
        reads = (_source(x, axes) if len(x.shape) == len(shape) else (x, (*axes, TABLE)) for x in node.inputs)
        sizes = {axis: n for axis, n in zip(axes, shape, strict=True) if axis is not None}
        return _Group([_Member(node, axes, tuple(reads))], sizes, readers)

    def neighbours(group: _Group) -> Iterator[_Group]:
        """Those that make what it reads, and then those that reduce the same long rows."""
        yield from (groups[x.node] for x, _ in group.reads if x.node in groups)
        row = group.roles.row if group.roles else set()
        for x, axes in group.reads:
            latest = (groups[node] for node in reading[x.viewed][-1:] if row & set(axes))
            yield from (other for other in latest if other.roles and other.roles.row)

    for node in graph.nodes:
        if isinstance(node, View):
            continue
        if isinstance(node, (Elementwise, Reduction)) and node.outputs[0].size:
            group = alone(node)
            while both := next(filter(None, map(group.joined_with, _others(group, neighbours(group)))), None):
                group = both
            groups |= {member.node: group for member in group.members}
            for x, _ in group.reads:
                reading[x.viewed].append(node)
        for x in node.overwritten:  # which could not happen in place before them
            for reader in reading.pop(x.viewed, ()):
                groups[reader].is_read = True
        for maker in (x.viewed.node for x in node.inputs):
            if maker in groups and groups[maker] is not groups.get(node):
                groups[maker].is_read = True
    graph.nodes = list(_in_order(graph.nodes, groups))
    graph.prune()


def _others(group: _Group, candidates: Iterator[_Group]) -> list[_Group]:
    nodes = {member.node for member in group.members}
    return [other for other in dict.fromkeys(candidates) if other.members[0].node not in nodes]


def _in_order(nodes: list[Node], groups: Mapping[Node, _Group]) -> Iterator[Node]:
    """A view waits for the nest that makes its array."""
    waiting: dict[Node, list[Node]] = {}
    for node in nodes:
        if node in groups:
            last = groups[node].members[-1].node
            views = waiting.setdefault(last, [])
            if node is last:
                del waiting[last]
                yield from (groups[node].node(), *views)
        elif isinstance(node, View) and (maker := node.inputs[0].viewed.node) and maker in groups:
            last = groups[maker].members[-1].node
            if last in waiting:
                waiting[last].append(node)
            else:
                yield node
        else:
            yield node
