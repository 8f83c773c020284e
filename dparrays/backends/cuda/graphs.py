"""Replays a long list of launches as a CUDA graph, which spares the host's time and the gaps between them.

Graphs are built node by node: a stream capture would make another thread's wait for the device fail. A graph
holds its addresses. Allocators soon repeat theirs, so a few sets get a graph each. Any other set is written
into the stream's latest graph, so the number of graphs that are ever built is bounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_void_p

from cuda.bindings import driver

from ..place import Bound
from . import library
from .card import Card, is_capturing
from .launcher import Launcher, Step, Stream
from .library import check, raise_for

FEWEST_LAUNCHES = 4
_MOST_GRAPHS, _REMEMBERED = 8, 32  # and sets of addresses that have come once
_EARLY_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a `CUgraphEdgeData`: the programmatic port and type

Key = tuple[int, tuple[int, ...]]  # a stream and its addresses


def _describe(step: Step) -> library.Node:
    (_, function, each, block), config = step.call, step.config
    sizes = config.groups, 1, 1, config.items, 1, 1, config.local_bytes
    return library.Node(function, *sizes, each and addressof(each), block and addressof(block))


class Graph:
    """The launcher's steps in a row, with the addresses that they have now."""

    def __init__(self, launcher: Launcher, key: Key) -> None:
        cuda, self.key = library.cuda(), key
        self.nodes = [(c_void_p(), _describe(step)) for step in launcher.steps]
        has_edge_data = hasattr(cuda, "cuGraphAddDependencies_v2")  # from CUDA 12.3 on
        with launcher.card.outside_capture():
            graph = check(driver.cuGraphCreate(0))
            self.held = [launcher.card.own(graph, driver.cuGraphDestroy)]  # an update names its nodes
            handle, before, one = c_void_p(int(graph)), None, c_size_t(1)
            for (node, description), step in zip(self.nodes, launcher.steps, strict=True):
                is_early = has_edge_data and step.config.attributes == addressof(library.STARTS_EARLY)
                awaited = c_size_t(bool(before) and not is_early)
                raise_for(
                    cuda.cuGraphAddKernelNode_v2(byref(node), handle, before, awaited, byref(description))
                )
                if before and is_early:
                    raise_for(cuda.cuGraphAddDependencies_v2(handle, before, byref(node), _EARLY_EDGE, one))
                if step.config.attributes == addressof(flag := library.COOPERATIVE):
                    raise_for(cuda.cuGraphKernelNodeSetAttribute(node, flag.id, byref(flag, 8)))
                before = byref(node)
            self.executable = check(driver.cuGraphInstantiate(graph, 0))
            self.held.append(launcher.card.own(self.executable, driver.cuGraphExecDestroy))

    def update(self, steps: set[int]) -> None:
        """These take the addresses that they have now. Runs that are already queued keep theirs."""
        executable, change = c_void_p(int(self.executable)), library.cuda().cuGraphExecKernelNodeSetParams_v2
        for i in steps:
            node, description = self.nodes[i]
            if error := change(executable, node, byref(description)):
                raise_for(error)


class Replayer(Launcher):
    def __init__(self, card: Card, stream: Stream, launches: Sequence[Bound], held: object) -> None:
        super().__init__(card, stream, launches, held, ())
        self.launches, self.built = launches, 0
        self.graphs: dict[Key, Graph] = {}
        self.latest: dict[int, Graph] = {}  # of each stream, since runs of one graph wait for each other
        self.seen: dict[Key, None] = {}
        self.readers: list[set[int]] = []  # the steps that use each address of a key

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        key = stream, self.addresses.pick(addresses)
        with self.lock:
            # Inside a caller's own capture, the launches themselves have to be recorded.
            graph = None if is_capturing(stream) else self.graphs.get(key) or self._prepare(key, addresses)
            if graph:
                self.latest[stream] = graph
                check(driver.cuGraphLaunch(graph.executable, stream))
            else:
                super().queue(addresses, stream)

    def _prepare(self, key: Key, addresses: Sequence[int]) -> Graph | None:
        """None on a stream's first run, which may well be its only one."""
        self.addresses.fill(addresses)
        graph = self.latest.get(key[0])
        has_come = key in self.seen if graph else any(stream == key[0] for stream, _ in self.seen)
        if has_come and self.built < _MOST_GRAPHS:
            graph, self.built = Graph(self, key), self.built + 1
        elif graph:
            del self.latest[key[0]], self.graphs[graph.key]  # in case of an interrupt
            self._remember(graph.key)
            graph.update(self._changed_steps(graph.key, key))
            graph.key = key
        else:
            self._remember(key)
            return None
        self.graphs[key] = graph
        return graph

    def _remember(self, key: Key) -> None:
        self.seen[key] = None
        if len(self.seen) > _REMEMBERED:
            del self.seen[next(iter(self.seen))]

    def _changed_steps(self, old: Key, new: Key) -> set[int]:
        if not self.readers:
            readers: dict[int, set[int]] = {slot: set() for slot in self.addresses.users}
            for i, (_, slots) in enumerate(self.launches):
                for slot, _ in slots:
                    readers[slot].add(i)
            self.readers = list(readers.values())
        return set().union(
            *(steps for steps, a, b in zip(self.readers, old[1], new[1], strict=True) if a != b)
        )
