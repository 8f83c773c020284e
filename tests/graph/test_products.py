"""NumPy's products as graphs, and the passes that join products."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays import backends
from dparrays.graph import products
from dparrays.graph.builder import Graph
from dparrays.graph.nodes import Operation, View
from dparrays.graph.passes import optimize
from dparrays.graph.symbols import Symbols
from dparrays.layout import dense_strides
from dparrays.ops.linear import GATED_LINEAR, GRAM
from tests.backends.imagined import HOPPER, ImaginedPlace
from tests.graph.sketches import run_sketch
from tests.ops.test_matmul import SHAPES
from tests.support import FULL, PLANNED_AS_GPU, assert_close, normal, on_device

SIZES = {"b": 3, "i": 20, "j": 33, "k": 18, "l": 2, "1": 1, "0": 0}
EINSUMS = [  # the subscripts, and the operands' axes if those differ
    "ij,jk",
    "bij,bkj->bki",
    "...ij,...jk blij,ljk",
    "ij,ij->i",
    "ii",
    "ibi->bi",
    "ij,kj,k,il->l",
    "i,j->ji",
    "ij,jk->i i1,jk",
    "...j,j->... 1bj,j",
    "ij,jk i0,0k",
    *FULL * ["lll->l", "ij->", ",i", "bij,jk,bkl->bli", "i...j,j...->i... iblj,j1l", "ij,ji"],
]


def operands_of(shapes, dtype):
    rng = np.random.default_rng(0)
    return [np.asarray(normal(rng, shape, scale=3) + 1).astype(dtype) for shape in shapes]


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    (assert_close if found.dtype.kind == "f" else np.testing.assert_array_equal)(found, expected)


@pytest.mark.parametrize("case", EINSUMS)
def test_einsum(case):
    subscripts, *axes = case.split()
    terms = (axes or [subscripts.split("->")[0]])[0].split(",")
    arrays = operands_of([[SIZES[letter] for letter in term] for term in terms], "float32")
    (found,) = run_sketch(lambda graph, *values: products.einsum(graph, subscripts, *values), *arrays)
    assert_close(found, np.einsum(subscripts, *(x.astype(float) for x in arrays)), "float32")


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        *((shapes, "float32") for shapes in SHAPES),
        (SHAPES[7], "int32"),
        (SHAPES[1], "bool"),
        (SHAPES[-1], "int32"),
    ],
    ids=str,
)
def test_matmul(shapes, dtype):
    a, b = operands_of(shapes, dtype)
    a = a & (np.arange(a.shape[-1]) < 2) if dtype == "bool" else a
    b = b & (np.arange(b.shape[-1]) % 2 == 0) if dtype == "bool" else b
    assert_same(run_sketch(products.matmul, a, b)[0], np.asarray(a @ b))


@pytest.mark.parametrize("axes", [1, ([0, -1], [2, 0])], ids=str)
def test_tensordot(axes):
    a, b = operands_of([(3, 20, 18), (18, 33, 3)], "float32")
    assert_same(
        run_sketch(lambda graph, *v: products.tensordot(graph, *v, axes), a, b)[0], np.tensordot(a, b, axes)
    )


def sketch(*shapes, place=None):
    graph = Graph((place := place or backends.default_place()).info)
    return graph, *(graph.input("float32", shape, dense_strides(shape)) for shape in shapes)


def operations_in(graph):
    return [node.name for node in graph.nodes if isinstance(node, Operation) and not node.is_constant]


@pytest.mark.parametrize(
    "subscripts", ["ij", "ijk,jk", "i,jk", "ij,jk->ii", "ij,jk->l", "i.j,jk", "ij,ij", "ii,jk", "...j,jk->k"]
)
def test_bad_subscripts_are_refused_as_by_numpy(subscripts):
    graph, a, b = sketch((2, 3), (3, 4))
    with pytest.raises(ValueError, match=r"."):
        np.einsum(subscripts, np.ones(a.shape), np.ones(b.shape))
    with pytest.raises(ValueError, match=r"subscript|broadcast"):
        products.einsum(graph, subscripts, a, b)


def test_a_chain_is_multiplied_from_its_thin_end():
    graph, *values = sketch((500, 500), (500, 500), (500, 500), (500,))
    products.einsum(graph, "ij,jk,kl,l", *values)
    assert [node.outputs[0].size for node in graph.nodes if not isinstance(node, View)] == [500] * 3


def test_symbolic_sizes_stay_so():
    symbols = Symbols([4, 40])
    batch, length = symbols.given
    graph, q, k, weight = sketch((batch, 3, length, 64), (batch, 3, length, 64), (64, 32))
    products.matmul(graph, products.matmul(graph, products.einsum(graph, "bhid,bhjd->bhij", q, k), k), weight)
    assert operations_in(graph) == ["matmul", "matmul", "linear"]
    assert symbols.evaluate([7, 99])


@pytest.mark.parametrize("family", ["cpu", "gpu"][PLANNED_AS_GPU:])
@pytest.mark.parametrize("order", ["F", "C"][: None if FULL else 1])
def test_a_matrix_times_its_transpose(family, order):
    x = np.asarray(normal(np.random.default_rng(0), (210, 700), "float64"), order=order)
    graph, a = sketch(x.shape)
    products.matmul(graph, a, graph.permute(a, [1, 0]))
    assert operations_in(graph) == ["gram"]
    with dpa.use_kernel(family):
        found = GRAM.run({"x": on_device(x.T).T}, {"activation": "abs", "precision": "float32"})["out"]
    assert_close(found, np.abs(x @ x.T))


def silu(x):
    return x / (1 + np.exp(-x))


def layers(x, weights, biases, linear=dpa.linear):
    """Three siblings, a gate with two products, and one with the halves of one product."""
    q, k, v = (linear(x, weight, bias) for weight, bias in zip(weights[:3], biases, strict=True))
    x = q[:, ::-1] * k[:, :1] + v[::-1]
    x = linear(x, weights[3]) * silu(linear(x, weights[4], biases[0]))
    y = linear(x, weights[5])
    return y[:, :40] * np.tanh(y[:, 40:])


@pytest.mark.parametrize("rows", [3, 70])
def test_siblings_become_one_and_gates_cost_no_pass(rows):
    rng = np.random.default_rng(0)
    x, biases = normal(rng, (rows, 64)), [normal(rng, 64), None, normal(rng, 64)]
    weights = [normal(rng, (n, 64), scale=1 / 8) for n in (64, 16, 64, 64, 64, 80)]
    frozen = [
        [None if a is None else dpa.freeze(on_device(a)) for a in arrays] for arrays in (weights, biases)
    ]
    function = dpa.jit(lambda x: layers(x, *frozen))
    expected = layers(
        x.astype(float), weights, biases, lambda x, w, b=None: x @ w.T + (0 if b is None else b)
    )
    assert_close(function(on_device(x)), expected)
    explained = dpa.explain(function, on_device(x))
    titles = [step.operation.split()[0] for step in explained.steps]
    assert titles[:2] == ["linear", "element-wise"]
    assert titles[2:] in (["linear"] * 4, ["gated_linear"] * 2)
    each = 2.6 if PLANNED_AS_GPU else 1.3  # Hopper splits float32 in two
    assert explained.constant_bytes < each * sum(weight.nbytes for weight in weights)


def test_a_gpu_takes_a_gate_as_one_product():
    graph, x = sketch((100, 64), place=ImaginedPlace(HOPPER))
    gate, up = (graph.input("float32", (64, 32), (32, 1), constant=name) for name in ("gate", "up"))
    graph.output(
        graph.map(
            "mul", products.matmul(graph, x, up), graph.activate(products.matmul(graph, x, gate), "silu")
        )
    )
    optimize(graph)
    assert operations_in(graph) == ["gated_linear"]


@pytest.mark.parametrize("rows", [3, 70])
def test_every_kernel_takes_a_gates_pairs(rows):
    x, weight, bias = operands_of([(rows, 64), (80, 64), (80,)], "float32")
    operands = {"x": on_device(x), "weight": on_device(weight), "bias": on_device(bias)}
    sums = x.astype(float) @ weight.T + bias
    for family in ["cpu", "gpu", "reference"][PLANNED_AS_GPU:]:
        with dpa.use_kernel(family):
            found = GATED_LINEAR.run(operands, {"activation": "abs", "precision": "float32"})["out"]
        assert_close(found, np.abs(sums[:, ::2] + sums[:, 1::2]), context=family)
