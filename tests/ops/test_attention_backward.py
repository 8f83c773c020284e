"""Attention's gradients and its dropout from every kernel, against PyTorch's autograd in float64."""

import math

import numpy as np
import pytest
import torch

import dparrays as dpa
from dparrays import backends
from dparrays.kernels.attention import BACKWARD_IMPLEMENTATIONS
from dparrays.layout import Tensor, dense_strides
from dparrays.ops.attention import GRAPH_ATTENTION, GRAPH_ATTENTION_BACKWARD
from dparrays.planning import selector
from dparrays.planning.plan import Plan
from dparrays.problems import Attention, AttentionBackward
from tests.backends.imagined import ARC, HOPPER
from tests.ops.test_attention import column, draw, layer, ones
from tests.support import DEVICE, FULL, VIEWS, assert_close, normal, on_device, results_of, viewed


def oracle(grad, q, k, v, mask=None, causal=False, window=None, lengths=None, scale=None, factors=1.0):
    """The result as "out", and the gradients. `factors` are dropout's."""
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    is_added = mask is not None and mask.dtype != bool
    given = {"q": q, "k": k, "v": v} | ({"mask": mask} if is_added else {})
    leaves = {name: torch.tensor(x.astype(float), requires_grad=True) for name, x in given.items()}
    length = np.reshape([keys] * batch if lengths is None else lengths, (batch, 1, 1, 1))
    exists = np.arange(keys) < length
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + length - queries)
    seen = exists & (abs(ahead) < (window or math.inf)) & ((ahead <= 0) | (not causal))
    seen = seen & (True if mask is None else mask != -math.inf if is_added else mask)
    k, v = (
        leaves[n].where(torch.tensor(exists).mT, 0).repeat_interleave(heads // k.shape[1], 1) for n in "kv"
    )
    scores = leaves["q"] @ k.mT * (size**-0.5 if scale is None else scale) + leaves.get("mask", 0)
    blind = torch.tensor(~seen.any(3, keepdims=True))
    weights = (
        scores.where(torch.tensor(seen), -math.inf).masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)
    )
    y = weights * torch.tensor(factors) @ v
    y.backward(torch.tensor(grad.astype(float)))
    return {"out": y.detach().numpy()} | {name: x.grad.numpy() for name, x in leaves.items()}


def compare(gradients, expected, dtype):
    """A gradient may cancel to nothing, so the errors count against at least the size of its terms."""
    assert (gradients.mask is None) == ("mask" not in expected)
    tolerance = {"float16": 4e-3, "float32": 4e-5, "float64": 1e-11}[str(dtype)]
    for name in expected.keys() - {"out"}:
        found, largest = dpa.asnumpy(getattr(gradients, name)), np.abs(expected[name]).max(initial=0)
        assert found.shape == expected[name].shape
        size = max(largest, np.abs(expected["v"]).max(initial=0))
        np.testing.assert_allclose(found, expected[name], rtol=0, atol=tolerance * size, err_msg=name)


def check(arrays, options, rng):
    arrays = normal(rng, (*arrays[0].shape[:3], arrays[2].shape[3]), arrays[0].dtype), *arrays
    views = [str(view) for view in rng.choice([*VIEWS, *["first"] * 6], 5)]
    operands = [viewed(x, view) for x, view in zip(arrays, views, strict=False)]
    given = {name: viewed(x, views[4]) if name == "mask" else x for name, x in options.items()}
    expected = oracle(*arrays, **options)
    for gradients in results_of(dpa.attention_backward, *operands, **given):
        compare(gradients, expected, arrays[0].dtype)


def test_a_query_that_sees_no_key_has_no_part_in_any_gradient():
    arrays, mask = map(column, ([1, 1], [1, 1], [0, 1], [10, 20])), [[0, 0], [-math.inf, -math.inf]]
    for found in results_of(dpa.attention_backward, *arrays, mask=on_device(np.float32(mask))):
        values = [dpa.asnumpy(x).ravel() for x in (found.q, found.k, found.v, found.mask)]
        expected = [1.966119, 0, -1.966119, 1.966119, 0.268941, 0.731059, -1.966119, 1.966119, 0, 0]
        np.testing.assert_allclose(np.concatenate(values), expected, rtol=3e-5)


KINDS = [
    ("float32", "float32", False, (40, 24)),
    *bool(DEVICE) * [("float16", "bool", False, (40, 136))],  # Hopper has other ways with halves
    *FULL
    * [
        (dtype, mask, few, sizes)
        for dtype in ("float16", "float32", "float64")
        for mask, sizes in (("bool", (64, 64)), (None, (128, 128)), (dtype, (21, 150)), (None, (256, 256)))
        for few in (False, True)
    ],
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kernel_matches_the_oracle(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(12):
        check(*draw(rng, *kind), rng)


@pytest.mark.parametrize("shape", [(1,), (150, 1), (2, 1, 1, 200), (2, 150, 200)], ids=str)
def test_a_masks_gradient_has_its_shape(shape):
    rng = np.random.default_rng(0)
    check(layer(150, 200), {"mask": normal(rng, shape), "causal": True}, rng)


def test_the_lowest_float_in_a_mask_is_only_a_number():
    q, k, v = layer(40, 200)
    mask = np.zeros((2, 1, 1, 200), "float32")
    mask[0], mask[1, ..., :150] = np.finfo("float32").min, np.finfo("float32").min
    check((q, k, v), {"mask": mask}, np.random.default_rng(0))


@pytest.mark.skipif(bool(DEVICE), reason="it describes the default device differently")
def test_with_many_narrow_cores_and_small_work_groups(pretend):
    """Rows are then split, and tiles are those of AVX2."""
    pretend(vector_bytes=32, compute_units=48, max_group_size=64)
    rng = np.random.default_rng(0)
    for queries, keys in ((30, 700), (700, 30)):
        check((normal(rng, (1, 2, queries, 12)), *normal(rng, (2, 1, 1, keys, 12))), {"window": 600}, rng)


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis(empty):
    batch, heads, queries, keys, columns = (0 if axis == empty else 2 for axis in range(5))
    q, k, v = ones(batch, heads, queries, 3), ones(batch, heads, keys, 3), ones(batch, heads, keys, columns)
    found = dpa.attention_backward(ones(batch, heads, queries, columns), q, k, v, mask=ones(queries, keys))
    for x, gradient in ((q, found.q), (k, found.k), (v, found.v), (ones(queries, keys), found.mask)):
        np.testing.assert_array_equal(gradient, np.zeros_like(x), strict=True)


def test_grad_uses_what_the_forward_pass_has():
    rng = np.random.default_rng(0)
    arrays, mask, grad = layer(50, 70), normal(rng, (2, 50, 70)), normal(rng, (2, 2, 50, 64))
    slopes = dpa.grad(
        lambda q, k, v, mask, grad: (dpa.attention(q, k, v, mask=mask) * grad).sum(), (0, 1, 2, 3)
    )
    given = [*map(on_device, (*arrays, mask, grad))]
    found = dpa.Gradients(**dict(zip(("q", "k", "v", "mask"), slopes(*given), strict=True)))
    compare(found, oracle(grad, *arrays, mask), "float32")
    assert "attention" in [step.operation.split()[0] for step in dpa.explain(slopes, *given).steps]


def dropout_factors(shape, **dropout):
    """Equal weights pick them out of an identity."""
    batch, heads, queries, keys = shape
    v = np.broadcast_to(np.eye(keys, dtype="float32"), (batch, heads, keys, keys))
    q, k = (np.zeros((batch, heads, n, 1), "float32") for n in (queries, keys))
    with dpa.use_kernel("reference"):
        return dpa.asnumpy(GRAPH_ATTENTION.call_with(*map(on_device, (q, k, v)), **dropout)) * float(keys)


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_every_kernel_drops_the_same_weights_in_both_directions(share):
    rng, dropout = np.random.default_rng(0), {"dropout": share, "seed": on_device(np.array([-(2**40) - 7]))}
    (grad, q), (k, v) = normal(rng, (2, 2, 4, 130, 64)), normal(rng, (2, 2, 2, 197, 64))
    factors = (dropout_factors((2, 4, 130, 197), **dropout) != 0) / (1 - share or 1)
    options = {"lengths": np.array([197, 150]), "causal": True}
    expected, arrays = oracle(grad, q, k, v, factors=factors, **options), [*map(on_device, (q, k, v))]
    for y in results_of(GRAPH_ATTENTION.call_with, *arrays, **options, **dropout):
        assert_close(y, expected["out"])
    given = dict(zip("qkv", arrays, strict=True)) | {"lengths": options["lengths"], "seed": dropout["seed"]}
    defaults = {name: GRAPH_ATTENTION.signature.parameters[name].default for name in GRAPH_ATTENTION.options}
    kept = GRAPH_ATTENTION.run(given, defaults | {"causal": True, "dropout": share, "return_stats": True})
    options |= dropout | {"y": kept["out"], "stats": kept["stats"]}
    for gradients in results_of(GRAPH_ATTENTION_BACKWARD.call_with, on_device(grad), *arrays, **options):
        compare(gradients, expected, "float32")


def test_dropout_shows_no_pattern():
    first, second = (dropout_factors((2, 2, 256, 256), dropout=0.1, seed=np.array([n])) for n in (0, 1))
    np.testing.assert_allclose(np.unique(first.round(4)), [0, 1 / 0.9], atol=1e-4)
    noise, limit = (first - 1) * 3, 4.5 / math.sqrt(first.size)  # of variance 1
    shifts = [(0, 1), (1, 1), *((axis, n) for axis in (2, 3) for n in (1, 2, 3, 8, 64))]
    others = [1, (second - 1) * 3, noise.swapaxes(2, 3) * (1 - np.eye(256))]
    for other in (*others, *(np.roll(noise, n, axis) for axis, n in shifts)):
        assert abs(np.mean(noise * other)) < limit
    for axis in (2, 3):
        assert 0.8 < noise.sum(axis).var() / 256 < 1.2


@pytest.mark.parametrize("device", [None, HOPPER, ARC], ids=lambda device: device and device.name)
def test_scratch_grows_with_the_length(device):
    def scratch_bytes(length):
        q = Tensor("q", "float32", (1, 8, length, 64), dense_strides((1, 8, length, 64)))
        mask = q.pick([None, None, None, 2])
        problem = AttentionBackward(
            Attention(q, q, q, q, mask, None, True, None, None, "float32"), q, q, q, q, mask
        )
        plan = Plan(device or backends.default_place().info, "float32")
        selector.choose("attention", BACKWARD_IMPLEMENTATIONS, problem, plan.device).fill(problem, plan)
        return plan.scratch_bytes

    assert scratch_bytes(50_000) <= 11 * scratch_bytes(5000)


def test_the_grad_must_have_the_results_shape():
    with pytest.raises(ValueError, match=r"grad must have shape \(2, 4, 3, 6\)"):
        dpa.attention_backward(ones(2, 4, 3, 8), ones(2, 4, 3, 8), ones(2, 2, 5, 8), ones(2, 2, 5, 6))
