"""Gathers, scatters and scans, with each family of kernels, against NumPy."""

import functools
import re

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends.cuda.binaries import fetch_ptx
from dparrays.graph import indexing
from dparrays.graph.builder import Graph
from dparrays.graph.scans import scan, sorted_end
from dparrays.graph.schedule import Schedule
from dparrays.graph.symbols import Symbols
from dparrays.layout import dense_strides
from tests.backends.imagined import H100, ImaginedPlace
from tests.graph.sketches import run_sketch
from tests.support import FULL, PLANNED_AS_GPU, assert_close

FAMILIES = ["gpu"] if PLANNED_AS_GPU else ["cpu", "gpu"]


def ufunc(combine):
    return np.multiply if combine == "mul" else getattr(np, combine)


def run(family, sketch, *arrays):
    with dpa.use_kernel(family):
        return run_sketch(sketch, *arrays)


def small_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    return rng.integers(0 if dtype[0] in "ub" else -3, 2 if dtype == "bool" else 4, shape).astype(dtype)


def check_scatter(family, combine, dtype, shape, count, skew=1.0):
    """Into the middle axis."""
    rng = np.random.default_rng(count)
    x, values = small_numbers(rng, shape, dtype), small_numbers(rng, (shape[0], count, shape[2]), dtype)
    index = (rng.random(count) ** skew * shape[1]).astype("int64") - shape[1] * rng.integers(0, 2, count)
    (found,) = run(family, lambda g, x, i, v: indexing.scatter(g, x, [None, i], v, combine), x, index, values)
    if combine == "set":
        x[:, index] = values
    else:
        ufunc(combine).at(x, (slice(None), index), values)
    np.testing.assert_array_equal(found, x, strict=True)


SCATTERS = [
    ((1, 5, 1), 1),
    ((3, 9, 21), 20),
    ((1, 7, 1), 40_001),
    ((2, 300, 3), 15_000),
    ((1, 30_000, 1), 9000),
    ((2, 50, 37), 700),
]


@pytest.mark.parametrize("family", [*FAMILIES, "reference"])
@pytest.mark.parametrize(("combine", "dtype"), [("add", "float32"), ("set", "float32"), ("add", "int64")])
def test_scatters(family, combine, dtype):
    for shape, count in SCATTERS:
        for skew in (1, 30):
            check_scatter(family, combine, dtype, shape, count, skew)


def check_scan(family, combine, dtype, shape):
    x = small_numbers(np.random.default_rng(0), shape, dtype)
    (found,) = run(family, lambda g, x: scan(g, x, combine, 1), x)
    expected = ufunc(combine).accumulate(x, 1, dtype)
    np.testing.assert_array_equal(found, expected, strict=True)


SCANS = [(3, 1, 1), (5, 7, 1), (4, 1003, 1), (2, 270_001, 1), (2, 40, 37), (1, 90_001, 3), (1, 9, 2100)]


@pytest.mark.parametrize("family", [*FAMILIES, "reference"])
def test_scans(family):
    for shape in SCANS:
        check_scan(family, "add", "float32", shape)


OTHER_KINDS = [("maximum", "float64"), ("add", "uint8"), ("logical_or", "bool")] + FULL * [
    *(("add", dtype) for dtype in ("bool", "int32", "uint64", "float64")),
    *((combine, "int16") for combine in ("mul", "minimum", "bitwise_and", "bitwise_xor")),
    *((combine, "uint32") for combine in ("maximum", "bitwise_and")),
    ("fmin", "float16"),
    ("logical_and", "bool"),
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("combine", "dtype"), OTHER_KINDS)
def test_other_types_and_primitives(family, combine, dtype):
    for shape, count in SCATTERS if FULL else SCATTERS[-1:]:
        check_scatter(family, combine, dtype, shape, count)
    for shape in SCANS if FULL else SCANS[2:3]:
        check_scan(family, combine, dtype, shape)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_product_overflows_only_where_the_true_one_does(family):
    x = np.tile(np.float32([1e-30, 1e30, 1e30, 1e-30]), 10)
    np.testing.assert_allclose(run(family, lambda g, x: scan(g, x, "mul", 0), x)[0], np.cumprod(x), 1e-5)

    def multiply_at(graph, start, index, factors):
        return indexing.scatter(graph, start, [index], factors, "mul")

    operands = np.float32([0, 1]), np.zeros(40_000, "int64"), np.full(40_000, 2, "float32")
    assert run(family, multiply_at, *operands)[0].tolist() == [0, 1]


def test_scans_of_views_and_with_conversions():
    def sketch(graph, x):
        backwards, nothing = graph.cut(x, 2, slice(None, None, -2)), graph.cut(x, 0, range(0))
        positive = graph.map("gt", x, 0.0, dtype="bool")
        views = scan(graph, graph.permute(x, (2, 0, 1)), "add", -1), scan(graph, backwards, "add", 2)
        return *views, scan(graph, positive, "add", 0, "int64"), scan(graph, nothing, "add", 0)

    x = small_numbers(np.random.default_rng(0), (4, 5, 30), "float32")
    expected = x.transpose(2, 0, 1).cumsum(-1), x[..., ::-2].cumsum(2), (x > 0).cumsum(0), x[:0]
    for found, wanted in zip(run_sketch(sketch, x), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("family", [*FAMILIES, "reference"])
@pytest.mark.parametrize(
    ("dtype", "last"), [("float32", False), ("uint64", True)] + FULL * [("float16", True)]
)
def test_the_end_of_a_stable_sort(family, dtype, last):
    rng = np.random.default_rng(0)
    for shape, count in [((2, 3, 2), 3), ((3, 700, 2), 64), ((1, 40_000, 1), 5)]:
        x = rng.integers(-shape[1] // 2, shape[1] // 2, shape).astype(dtype)
        if "float" in dtype:
            x[rng.random(shape) < np.linspace(0.95, 0, shape[0])[:, None, None]] = np.nan
        (found,) = run(family, functools.partial(sorted_end, axis=1, count=count, last=last), x)
        order = np.argsort(x, 1, kind="stable")
        np.testing.assert_array_equal(found, order[:, -count:] if last else order[:, :count])


@pytest.mark.parametrize("pattern", ["i", ":j", "ij", "i:j", ":ij", "i::j", ":i:j", "jij"])
@pytest.mark.parametrize("order", "CF")
def test_several_indices_place_their_axes_as_in_numpy(pattern, order):
    rng = np.random.default_rng(0)
    x = np.asarray(small_numbers(rng, (4, 5, 6, 4), "float32"), order=order)
    i, j = rng.integers(-4, 4, (3, 1)), rng.integers(-4, 4, 7)
    key = tuple({"i": i, "j": j, ":": slice(None)}[letter] for letter in pattern)
    values = small_numbers(rng, x[key].shape, "float32")

    def sketch(graph, x, i, j, values):
        indices = [{"i": i, "j": j, ":": None}[letter] for letter in pattern]
        return indexing.gather(graph, x, indices), indexing.scatter(graph, x, indices, values, "add")

    gathered, scattered = run_sketch(sketch, x, i, j, values)
    np.testing.assert_array_equal(gathered, x[key], strict=True)
    np.add.at(x, key, values)
    np.testing.assert_array_equal(scattered, x)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("width", [1, 9])
def test_along_an_axis(family, width):
    def sketch(graph, x, index):
        indices, one = indexing.along_axis(graph, x.shape, 1, index), graph.full((), 1, x.dtype)
        return indexing.take_along_axis(graph, x, 1, index), indexing.scatter(graph, x, indices, one, "add")

    rng = np.random.default_rng(0)
    x, index = small_numbers(rng, (50, 6), "float32"), rng.integers(-6, 6, (50, width))
    taken, counted = run(family, sketch, x, index)
    np.testing.assert_array_equal(taken, np.take_along_axis(x, index, 1))
    np.add.at(x, (np.arange(50)[:, None], index), 1)
    np.testing.assert_array_equal(counted, x)


def add_at(graph, x, index, values):
    return indexing.scatter(graph, x, [index], values, "add")


def test_negative_and_repeated_indices():
    table, index = np.float32([10, 20, 30]), np.array([-1, 2, 0])
    assert run_sketch(lambda g, x, i: indexing.take(g, x, 0, i), table, index)[0].tolist() == [30, 30, 10]
    assert run_sketch(add_at, 0 * table, index, np.float32([1, 10, 100]))[0].tolist() == [100, 0, 11]
    operands = np.ones(3, "float32"), np.array([2, -1, 0, 2]), np.float32([10, 100, 1000, 5])
    assert run_sketch(add_at, *operands)[0].tolist() == [1001, 1, 116]


def test_a_frequent_row_is_not_summed_in_16_bits():
    def sketch(graph, index):
        zeros, one = graph.full([2], 0, "bfloat16"), graph.full((), 1, "bfloat16")
        return graph.cast(add_at(graph, zeros, index, one), "float32")

    assert run_sketch(sketch, np.zeros(3072, "int64"))[0].tolist() == [3072, 0]


@pytest.mark.parametrize("wrong", [3, -4, 2**16, 2**40, -(2**63)])
def test_an_index_out_of_range_is_an_error(wrong):
    x, index = np.zeros((3, 3), "float32"), np.array([0, wrong])
    for sketch in (
        lambda g, x, i: indexing.take(g, x, 0, i),
        lambda g, x, i: indexing.gather(g, x, [g.full((), 0, "int64"), i]),
        lambda g, x, i: add_at(g, x, i, g.full((), 1, "float32")),
    ):
        with pytest.raises(IndexError, match=str(wrong)):
            run_sketch(sketch, x, index)
    with pytest.raises(IndexError if wrong > 0 else ValueError):
        run_sketch(lambda g, i: indexing.bincount(g, i, None, 3), index)


def test_an_embedding_takes_no_negative_index():
    table = np.ones(3, "float32")
    with pytest.raises(IndexError, match="-1"):
        run_sketch(lambda g, x, i: indexing.take(g, x, 0, i, wraps=False), table, np.array([-1]))


def test_indices_that_are_masked_out_are_neither_checked_nor_used():
    def sketch(graph, x, index):
        where = graph.map("lt", index, 2, dtype="bool")
        return indexing.scatter(graph, x, [index], graph.full((), 1, x.dtype), "add", where=where)

    assert run_sketch(sketch, np.zeros(3, "float32"), np.array([1, 99, 2, 1]))[0].tolist() == [0, 2, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("uniform", [True, False])
def test_histograms_settle_every_edge_as_numpy_does(dtype, uniform):
    edges = np.histogram_bin_edges(np.zeros(1, dtype), 37, (-0.3, 1.1))
    near = [edges, np.nextafter(edges, 9), np.nextafter(edges, -9), [np.nan, np.inf, -np.inf]]
    x = np.concatenate([*near, np.random.default_rng(0).standard_normal(999)], dtype=dtype)
    (counts,) = run_sketch(lambda g, x, edges: indexing.histogram(g, x, edges, None, uniform), x, edges)
    np.testing.assert_array_equal(counts, np.histogram(x, edges)[0], strict=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    x = np.float32([np.nan, np.inf, *np.arange(-1, 6, 0.5)])
    for ordered in ([], [0, 1, 1, 1, 2, 4, np.nan]):
        (found,) = run_sketch(lambda g, a, x: indexing.searchsorted(g, a, x, side), np.float32(ordered), x)
        np.testing.assert_array_equal(found, np.searchsorted(np.float32(ordered), x, side))


@pytest.mark.skipif(PLANNED_AS_GPU, reason="only a CPU has a number of threads")
@pytest.mark.parametrize("bins", [100, 1_000_000])
def test_sums_have_the_same_bits_on_any_number_of_cores(bins, pretend):
    def sketch(graph, index, weights):
        return indexing.bincount(graph, index, weights, bins), scan(graph, weights, "add", 0)

    rng, results = np.random.default_rng(0), set()
    index, weights = (rng.random(300_000) ** 4 * bins).astype("int64"), rng.random(300_000, "float32")
    for cores in (1, 2, 7):
        pretend(compute_units=cores)
        sums = run_sketch(sketch, index, weights)
        results.add(np.concatenate(sums).tobytes())
    assert_close(sums[0], np.bincount(index, weights, bins))
    assert_close(sums[1], weights.cumsum(dtype="float64"))
    assert len(results) == 1


def planned_for_nvidia(sketch, *operands):
    """The launches, and the schedule. The sketch's result overwrites its first operand."""
    graph = Graph((place := ImaginedPlace(H100)).info)
    values = [graph.input(dtype, shape, dense_strides(shape)) for dtype, shape in operands]
    graph.overwritten[graph.output(sketch(graph, *values))] = values[0]
    schedule = Schedule(graph, place)
    return [
        launch for planned in schedule.plan_steps(()).values() for launch, _ in planned.launches
    ], schedule


def test_a_cache_is_updated_where_it_lies():
    def sketch(graph, cache, rows, new):
        return indexing.scatter(graph, indexing.scatter(graph, cache, [None, rows], new), [None, rows], new)

    operands = ("float16", (8, 4096, 64)), ("int64", (1,)), ("float16", (8, 1, 64))
    launches, schedule = planned_for_nvidia(sketch, *operands)
    assert [work.title for work in schedule.works] == ["element-wise", "scatter", "scatter"]
    assert all(launch.groups <= 2 for launch in launches)


def test_values_may_come_from_the_array_that_is_written():
    def sketch(graph, x, index):
        x = graph.map("add", x, x)
        return indexing.scatter(graph, x, [index], graph.cut(x, 0, range(3)))

    (found,) = run_sketch(sketch, np.arange(9, dtype="float32"), np.array([1, 2, 3]))
    assert found.tolist() == [0, 0, 2, 4, 8, 10, 12, 14, 16]


def test_sizes_may_stay_symbolic():
    symbols, graph = Symbols([50, 7]), Graph((place := ImaginedPlace(H100)).info)
    rows, count = symbols.given
    x, i = graph.input("float32", (rows, 8), (8, 1)), graph.input("int64", (count,), (1,))
    picked = indexing.gather(graph, x, [i, i])
    graph.output(add_at(graph, x, i, graph.reshape(scan(graph, picked, "add", 0), (count, 1))))
    Schedule(graph, place)
    assert symbols.evaluate([90, 300]) is not None


def test_the_gpu_kernels_compile_for_nvidia_without_float_atomics():
    def sketch(graph, x, few, counts, index, values):
        sums = [add_at(graph, y, index, graph.cast(values, y.dtype)) for y in (x, few, counts)]
        for y in (*sums, scan(graph, values, "add", 0), sorted_end(graph, values, 0, 3)):
            graph.output(y)
        return indexing.scatter(graph, x, [index], values)

    targets = ("float32", (9000,)), ("float32", (9,)), ("int64", (9000,))
    launches, _ = planned_for_nvidia(sketch, *targets, ("int64", (9000,)), ("float32", (9000,)))
    ptx = "".join(fetch_ptx(each).code.decode() for each in {x.signature: x for x in launches}.values())
    assert re.search(r"(atom|red)\S*\.add\.u64", ptx)
    assert not re.search(r"\s(atom|red)\S*\.(f32|cas)|\.f64", ptx)
