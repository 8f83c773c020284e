"""A user's kernel as a node of a graph."""

import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays import backends
from dparrays.arrays import DESCRIBERS
from dparrays.graph.builder import Graph
from dparrays.graph.program import Program
from dparrays.graph.schedule import Schedule
from dparrays.graph.user_kernels import Argument, call_kernel
from tests.support import DEVICE, on_device

PLACE = backends.find_place(DEVICE)


def run_sketch(sketch, *given):
    """With no front end."""
    arrays = [*map(on_device, given)]
    addresses, specs = zip(*(DESCRIBERS[type(a)](a) for a in arrays), strict=True)
    graph = Graph((place := specs[0].place).info)
    made = sketch(graph, *(graph.input(*spec[:3]) for spec in specs))
    for value in made if isinstance(made, (list, tuple)) else [made]:
        graph.output(value)
    program = Program(Schedule(graph, place), place.empty)
    program.waits_for_complaints = True
    program.load(addresses)
    results = program.run(*([each[i] for i in program.read] for each in (arrays, addresses)))
    return [dpa.asnumpy(y) for y in results]


@dl.kernel
def axpy(item, y, x, numbers):
    i = item.get_id(0)
    y[i] += numbers[0] * x[i + numbers[1]]


def launched(graph, kernel, space, y, *others):
    """The new y, which has to be all that is written."""
    written = call_kernel(graph, PLACE, kernel, space, (y, *others))
    assert list(written) == [y]
    return written[y]


def test_a_kernel_changes_only_its_own_copy_of_a_value():
    def sketch(graph, x):
        doubled = graph.map("add", x, x)
        y = launched(graph, axpy, dl.Range(4), Argument(doubled), Argument(doubled), (0.5, -1))
        return y, launched(
            graph, axpy, dl.Range(4), Argument(graph.full([5], 1, x.dtype)), Argument(x), (-2.0, 1)
        )

    first, second = run_sketch(sketch, np.arange(5, dtype="float32"))
    assert first.tolist() == [4, 2, 5, 8, 8]
    assert second.tolist() == [-1, -3, -5, -7, 1]


def test_an_array_that_is_passed_twice_is_one_memory():
    @dl.kernel
    def twice(item, a, b, step):
        a[item.get_id(0)] += step
        b[item.get_id(0)] *= 2

    def sketch(graph, x, step):
        both = Argument(x)
        return launched(graph, twice, dl.Range(3), both, both, Argument(graph.reshape(step, ()), "float"))

    assert run_sketch(sketch, np.float32([1, 2, 3]), np.float32([0.5]))[0].tolist() == [3, 5, 7]


def test_work_groups_and_several_results():
    @dl.kernel
    def mirror(item, x, y, local):
        i = item.get_local_id(0)
        local[i] = x[item.get_global_id(0)]
        dl.group_barrier(item.get_group())
        x[item.get_global_id(0)] = local[3 - i]
        y[item.get_global_id(0)] += i

    def sketch(graph, x):
        x = graph.map("neg", x)
        arguments = Argument(x), Argument(x), dl.LocalAccessor(4, "int32")
        return list(call_kernel(graph, PLACE, mirror, dl.NdRange((8,), (4,)), arguments).values())

    x, y = run_sketch(sketch, -np.arange(8, dtype="int32"))
    assert x.tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    assert y.tolist() == [0, 2, 4, 6, 4, 6, 8, 10]


def test_bounds_are_checked_on_request(monkeypatch):
    def shifted(by):
        return lambda graph, x: launched(graph, axpy, dl.Range(4), Argument(x), Argument(x), (1.0, by))

    monkeypatch.setenv("DPARRAYS_CHECK_BOUNDS", "1")
    assert run_sketch(shifted(1), np.ones(5, "float32"))[0].tolist() == [2, 2, 2, 2, 1]
    with pytest.raises(IndexError, match=r"within its array.*5"):
        run_sketch(shifted(2), np.ones(5, "float32"))


def test_a_mistake_names_the_kernel():
    with pytest.raises(TypeError, match=r"kernel axpy: .*numbers"):
        run_sketch(lambda graph, x: launched(graph, axpy, dl.Range(1), Argument(x)), np.ones(1, "float32"))
