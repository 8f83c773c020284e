"""PyTorch's own samples of its operators, whether we run them or call them: values, strides and gradients."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from dparrays.torch.backend import compile_graph
from tests.pytorch.support import TORCH_DEVICE
from tests.support import FULL

if not FULL:
    pytest.skip("long", allow_module_level=True)

with torch.backends.__allow_nonbracketed_mutation():  # the import would lock the flags for all other tests
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("ignore")]

SAMPLES = 4  # of each operator, spread over its list
KIND = torch.device(TORCH_DEVICE).type
UNDEFINED = ("empty", "resize", "jiterator")  # their values; or the operator itself, without a card
OPERATORS = {op.full_name: op for op in op_db if not any(word in op.name for word in UNDEFINED)}
VARIANTS = {  # the type, and whether sizes are symbolic
    "float": (torch.float32, False),
    "symbolic": (torch.float32, True),
    "integer": (torch.int32, False),
    "bool": (torch.bool, False),
}
CASES = [
    pytest.param(op, dtype, dynamic, id=f"{variant}-{name}")
    for name, op in OPERATORS.items()
    for variant, (dtype, dynamic) in VARIANTS.items()
    if dtype in op.supported_dtypes(KIND)
]


def outcome(op, sample, backend, dynamic=False):
    leaves, outline = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    beside = torch.ones(2, device=TORCH_DEVICE)  # a graph without floats would be left to PyTorch

    def function(*tensors):
        given = list(leaves)
        for i, tensor in zip(places, tensors, strict=True):
            given[i] = tensor
        first, args, kwargs = tree_unflatten(given, outline)
        return op.op(first, *args, **kwargs), beside * 2

    torch._dynamo.reset()
    torch.manual_seed(0)
    copied = copy.deepcopy if op.name == "as_strided" else torch.clone  # it reaches beyond its input's view
    tensors = [leaves[i] if leaves[i].requires_grad else copied(leaves[i]) for i in places]
    run = torch.compile(function, backend=backend, dynamic=dynamic) if backend else function
    results = [y for y in tree_leaves(run(*tensors)) if isinstance(y, torch.Tensor)]
    # The stride of an axis with one element means nothing.
    strides = [
        [stride for n, stride in zip(y.shape, y.stride(), strict=True) if n > 1 and y.numel()]
        for y in results
        if y.layout == torch.strided
    ]
    seeded = [y for y in results if y.requires_grad and y.is_floating_point() and y.layout == torch.strided]
    seeds = [
        torch.linspace(0.5, 1.5, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) for y in seeded
    ]
    wanted = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(seeded, wanted, seeds, materialize_grads=True) if seeded else ()
    return [y.detach() for y in (*results, *gradients, *tensors)], strides


def compare(op, sample, backend, dynamic, expected):
    tensors, strides = outcome(op, sample, backend, dynamic)
    assert strides == expected[1]
    for ours, theirs in zip(tensors, expected[0], strict=True):
        is_dense = theirs.is_floating_point() and theirs.layout == torch.strided and theirs.numel()
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if is_dense else 0.0
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * max(largest, 1), equal_nan=True)


def is_right_in_pytorch(op, sample, dynamic, expected):
    """Whether its own tracer, without a compiler, gives eager's results."""
    try:
        compare(op, sample, "aot_eager", dynamic, expected)
    except Exception:
        return False
    return True


@pytest.mark.parametrize(("op", "dtype", "dynamic"), CASES)
def test_an_operator_matches_eager(op, dtype, dynamic):
    differentiable, compared = op.supports_autograd and dtype.is_floating_point, 0
    samples = list(op.sample_inputs(TORCH_DEVICE, dtype, requires_grad=differentiable))
    for sample in samples[:: max(-(-len(samples) // SAMPLES), 1)]:
        expected = outcome(op, sample, None)
        try:
            compare(op, sample, compile_graph, dynamic, expected)
            compared += 1
        except Exception as error:
            if is_right_in_pytorch(op, sample, dynamic, expected):
                raise AssertionError(f"{sample.summary()}: {error}") from error
    if not compared:
        pytest.skip("PyTorch's tracer does not give eager's results")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "multi_head_attention_forward"])
def test_attention_without_gradients_matches_eager(name, dynamic):
    op = OPERATORS[f"nn.functional.{name}"]
    for sample in op.sample_inputs(TORCH_DEVICE, torch.float32):
        if not sample.kwargs.get("dropout_p"):
            with torch.no_grad():
                compare(op, sample, compile_graph, dynamic, outcome(op, sample, None))
