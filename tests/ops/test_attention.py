"""Attention from every kernel, against its formula in float64."""

import math

import numpy as np
import pytest

import dparrays as dpa
from dparrays import backends
from dparrays.kernels.attention import IMPLEMENTATIONS
from dparrays.layout import Tensor, dense_strides
from dparrays.ops.attention import GRAPH_ATTENTION
from dparrays.planning import selector
from dparrays.planning.plan import Plan
from dparrays.problems import Attention
from tests.backends.imagined import ARC, HOPPER
from tests.support import (
    DEVICE,
    FULL,
    VIEWS,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    viewed,
)


def oracle(q, k, v, mask=None, causal=False, window=None, lengths=None, scale=None):
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    y = np.zeros((batch, heads, queries, v.shape[3]))
    masks = np.broadcast_to(True if mask is None else mask, (batch, heads, queries, keys))
    for b, h in np.ndindex(batch, heads):
        length = keys if lengths is None else lengths[b]
        own_k, own_v = (x[b, h // (heads // k.shape[1]), :length].astype(float) for x in (k, v))
        ahead = np.arange(length) - (np.arange(queries)[:, None] + length - queries)
        seen, entries = (
            (abs(ahead) < (window or math.inf)) & ((ahead <= 0) | (not causal)),
            masks[b, h, :, :length],
        )
        with np.errstate(invalid="ignore"):
            scores = q[b, h].astype(float) @ own_k.T * (1 / math.sqrt(size) if scale is None else scale)
            scores = np.where(entries, scores, -np.inf) if entries.dtype == bool else scores + entries
            scores = np.where(seen, scores, -np.inf)
            rows = ~np.isneginf(scores).all(1)
            weights = np.exp(scores[rows] - scores[rows].max(1, keepdims=True, initial=-np.inf))
            y[b, h, rows] = weights / weights.sum(1, keepdims=True) @ own_v
    return y


def column(values, dtype="float32", size=1):
    return on_device(np.repeat(np.array(values, dtype).reshape(1, 1, -1, 1), size, 3))


def expect(expected, *arrays, **options):
    for y in results_of(dpa.attention, *arrays, **options):
        np.testing.assert_allclose(dpa.asnumpy(y).astype(float).ravel(), np.ravel(expected), rtol=5e-6)


def test_a_query_that_sees_no_key_gives_zeros():
    expect(
        [17.310586, 0], column([1, 1]), column([0, 1]), column([10, 20]), mask=[[True, True], [False, False]]
    )


def test_causal_aligns_the_last_query_with_the_last_key():
    expect([6, 14], column([0, 0]), column([0, 0, 0]), column([3, 9, 30]), causal=True)


def test_a_shared_head_serves_adjacent_heads():
    q, k = (on_device(np.ones((1, heads, 1, 1), "float32")) for heads in (4, 2))
    expect([5, 5, 7, 7], q, k, column([5, 7]).reshape(1, 2, 1, 1))


@pytest.mark.parametrize("large", [200, 60000])
def test_scores_may_overflow_float16(large):
    q, k = column([large], "float16", 4), column([large, large * 0.995], "float16", 4)
    expect([3], q, k, column([3, 9], "float16"))


def test_a_caches_unwritten_slots_are_not_read():
    k, v = column([0, 1, np.nan, np.inf]), column([10, 20, np.nan, np.nan])
    expect([17.310586], column([1]), k, v, lengths=[2])


def test_a_window_counts_the_querys_own_key():
    zeros, v = column([0] * 4), column([2, 4, 8, 16])
    expect([2, 3, 6, 12], zeros, zeros, v, causal=True, window=2)
    expect([12], column([0]), zeros, v, causal=True, window=2)
    expect([3, 14 / 3, 28 / 3, 12], zeros, zeros, v, window=2)


def test_a_mask_of_three_axes_starts_at_the_heads():
    q, k = (on_device(np.zeros((2, 2, length, 1), "float32")) for length in (1, 2))
    v = on_device(np.tile(np.float32([[1], [5]]), (2, 2, 1, 1)))
    expect([[1, 5], [1, 5]], q, k, v, mask=[[[True, False]], [[False, True]]])


def draw_mask(rng, kind, shape):
    """Whole blocks of it are hidden or clear, and others are mixed."""
    shape = [
        n if rng.random() < chance else 1 for n, chance in zip(shape, (0.5, 0.5, 0.7, 0.95), strict=True)
    ]
    coarse = rng.integers(0, 3, (*shape[:2], shape[2] // 200 + 1, shape[3] // 200 + 1))
    states = coarse.repeat(200, 2).repeat(200, 3)[:, :, : shape[2], : shape[3]]
    seen = (states == 1) | ((states == 2) & (rng.random(shape) < 0.7))
    return (
        seen if kind == "bool" else np.where(seen, normal(rng, shape) * (states == 2), -np.inf).astype(kind)
    )


def draw(rng, dtype, mask, few, sizes):
    batch, shared, sharing = (int(n) for n in rng.integers(1, (3, 3, 4)))
    queries = int(rng.integers(1, 3) if few else rng.choice([17, 49, 100, 197, 256, 330]))
    keys = int(rng.choice([1, 49, 128, 197, 450, 700, 1500 if few else 512]))
    q = normal(rng, (batch, shared * sharing, queries, sizes[0]), dtype, 2)
    k, v = (normal(rng, (batch, shared, keys, size), dtype) for size in sizes)
    options = {"causal": bool(rng.random() < 0.4)}
    if rng.random() < 0.3:
        options["window"] = int(rng.choice([1, 7, 64, 300]))
    if rng.random() < 0.3:
        options["scale"] = float(rng.choice([0.3, 0.05, 0.1, -0.2, 0]))
    if mask:
        options["mask"] = draw_mask(rng, mask, (*q.shape[:3], keys))
    if rng.random() < 0.4:
        options["lengths"] = rng.integers(0, keys + 1, batch)
        for b, length in enumerate(options["lengths"]):
            k[b, :, length:], v[b, :, length:] = np.inf, np.nan
    return (q, k, v), options


def check(arrays, options, rng):
    views = [str(view) for view in rng.choice([*VIEWS, *["first"] * 6], 5)]
    operands = [viewed(x, view) for x, view in zip(arrays, views, strict=False)]
    given = {name: viewed(x, views[3]) if name == "mask" else x for name, x in options.items()}
    check_into_guarded_out(
        dpa.attention, operands, given, oracle(*arrays, **options), arrays[0].dtype, views[4]
    )


KINDS = [
    ("float32", None, False, (64, 64)),
    ("float32", "bool", True, (40, 24)),
    ("float16", "float16", False, (21, 150)),
    *FULL
    * [
        (dtype, mask, few, sizes)
        for dtype in ("float16", "float32", "float64")
        for mask, sizes in ((None, (128, 128)), ("bool", (64, 64)), ("float32", (80, 33)), (None, (256, 256)))
        for few in (False, True)
    ],
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kernel_matches_the_oracle(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(24 if FULL else 10):
        check(*draw(rng, *kind), rng)


@pytest.mark.skipif(bool(DEVICE), reason="it describes the default device differently")
@pytest.mark.parametrize("few", [False, True])
def test_with_many_narrow_cores_and_small_work_groups(few, pretend):
    """Keys are then split, and tiles are those of AVX2."""
    pretend(vector_bytes=32, compute_units=48, max_group_size=64)
    rng = np.random.default_rng(few)
    q = normal(rng, (2, 2, 2 if few else 30, 12))
    k, v = normal(rng, (2, 2, 1, 4500, 12))
    mask = np.arange(4500) >= np.array([3000, 4500]).reshape(2, 1, 1, 1)  # some splits see nothing, or all
    check((q, k, v), {"mask": mask, "causal": True}, rng)
    v[:, :, 0] = np.nan
    for y in results_of(GRAPH_ATTENTION.call_with, q, k, v, mask=mask, skips=False):
        assert np.isnan(y[0]).all()


def layer(queries, keys, dtype="float32"):
    """Of the first kind above."""
    rng = np.random.default_rng(queries)
    return [normal(rng, (2, 2, length, 64), dtype) for length in (queries, keys, keys)]


def results(arrays, **options):
    return map(dpa.asnumpy, results_of(dpa.attention, *map(on_device, arrays), **options))


@pytest.mark.parametrize(
    "hiding", [{"causal": True}, {"window": 40}, {"mask": np.arange(200) < 150}], ids=min
)
def test_a_hidden_key_may_hold_anything(hiding):
    q, k, v = layer(200, 200)
    k[:, 0, 160], k[:, 1, 170] = np.nan, np.inf
    expected = oracle(q, k, v, **hiding)
    assert np.isfinite(expected[:, :, :120]).all()
    for y in results((q, k, v), **hiding):
        np.testing.assert_allclose(y, expected, atol=2e-5)


def test_nan_and_infinity_land_where_the_formula_puts_them():
    q, k, v = layer(40, 300)
    q[0, 0, 3, 5], v[0, 1, 7, 2], v[0, 1, 290, 4], v[0, 1, 100, 6] = np.nan, np.inf, -np.inf, np.nan
    k[1, 0, 20, 1], q[1, 1, 9], k[1, 1] = np.inf, q[1, 1, 9] * 1e30, k[1, 1] * 1e-30
    for y in results((q, k, v)):
        np.testing.assert_allclose(y, oracle(q, k, v), atol=2e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_the_lowest_float_in_a_mask_is_only_a_number(queries):
    q, k, v = layer(queries, 400)
    mask = np.zeros((2, 1, 1, 400), "float32")
    mask[0], mask[1, ..., :300] = np.finfo("float32").min, np.finfo("float32").min
    for y in results((q, k, v), mask=mask):
        assert_close(y[0], v[0].mean(1, keepdims=True).repeat(queries, 1))
        assert_close(y[1:], oracle(q[1:], k[1:, :, 300:], v[1:, :, 300:]))


def test_a_mask_that_is_alike_for_all_keys():
    arrays, mask = layer(200, 450), np.arange(200)[:, None] % 3 > 0
    for y in results(arrays, mask=mask):
        assert_close(y, oracle(*arrays, mask))


def test_a_long_sum_does_not_drift():
    q, k, v = layer(20, 20_000)
    for y in results((q[:1, :1] / 8, k[:1, :1], v[:1, :1] + 100)):
        assert_close(y, oracle(q[:1, :1] / 8, k[:1, :1], v[:1, :1] + 100))


def test_the_options_of_graphs():
    """A mask that repeats along the batch, and what keeps spelled-out attention's results as they were."""
    q, k, v = (np.concatenate([x, x + 1]) for x in layer(20, 500))
    mask = np.ones((2, 1, 20, 500), bool)
    mask[0, ..., :400], mask[1, :, 3] = False, False
    whole, defaults = np.tile(mask, (2, 1, 1, 1)), {"mask": on_device(mask)}

    def found(v, **options):
        arrays = map(on_device, (q, k, v))
        return map(dpa.asnumpy, results_of(GRAPH_ATTENTION.call_with, *arrays, **defaults, **options))

    for y in found(v, empty=np.nan):
        np.testing.assert_allclose(
            y, np.where(whole.any(3)[..., None], oracle(q, k, v, whole), np.nan), atol=2e-5
        )
    for y in found(v, hidden=-1e9):
        assert_close(y, oracle(q, k, v, np.where(whole, 0, -1e30)))
    v[:, :, 0, 0] = np.nan
    for y in found(v, skips=False, empty=np.nan):
        assert np.isnan(y[..., 0]).all()
        assert np.isfinite(y[0, ..., 1:]).all()


def test_views_of_one_product_in_a_program_and_out_over_an_operand():
    def attend(x, mask, lengths):
        q, k, v = (x[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
        return dpa.attention(q, k, v, mask=mask, lengths=lengths).transpose(0, 2, 1, 3).reshape(2, 50, -1)

    rng = np.random.default_rng(0)
    x, mask, lengths = normal(rng, (2, 50, 3, 2, 64)), rng.random((50, 50)) < 0.8, np.array([50, 31])
    arrays, (q, k, v) = [*map(on_device, (x, mask, lengths))], x.transpose(2, 0, 3, 1, 4)
    assert_close(
        dpa.jit(attend)(*arrays), oracle(q, k, v, mask, lengths=lengths).swapaxes(1, 2).reshape(2, 50, -1)
    )
    assert not any("copy" in step.operation for step in dpa.explain(dpa.jit(attend), *arrays).steps)
    own = on_device(q.copy())
    assert_close(dpa.attention(own, own, own, out=own), oracle(q, q, q))


@pytest.mark.parametrize("device", [None, HOPPER, ARC], ids=lambda device: device and device.name)
def test_scratch_grows_with_the_length_and_code_does_not(device):
    def plan(length):
        q = Tensor("q", "float32", (1, 8, length, 64), dense_strides((1, 8, length, 64)))
        problem = Attention(q, q, q, q, None, None, True, None, None, "float32")
        plan = Plan(device or backends.default_place().info, "float32")
        selector.choose("attention", IMPLEMENTATIONS, problem, plan.device).fill(problem, plan)
        return plan

    plans = [plan(length) for length in range(10_000, 100_001, 3000)]
    assert plans[-1].scratch_bytes <= max(11 * plans[0].scratch_bytes, 1 << 20)
    assert len({each.launches[-1].signature for each in plans}) <= 2


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": ones(4, 3, 8)}, ValueError, "q must have 4 axes"),
        ({"q": [[[[1.0]]]]}, TypeError, "q must be an array"),
        ({"k": None}, TypeError, "k must be an array"),
        ({"k": ones(2, 2, 5, 7)}, ValueError, r"k must be \(2, shared heads, keys, 8\)"),
        ({"k": ones(1, 2, 5, 8)}, ValueError, r"k must be \(2, "),
        ({"v": ones(2, 2, 4, 8)}, ValueError, "v must have the batch, heads and keys of k"),
        ({"v": ones(2, 2, 5, 8, dtype="int32")}, TypeError, "v must be one of float16"),
        ({"q": ones(2, 3, 3, 8)}, ValueError, "2 heads of k and v must divide the 3"),
        ({"mask": ones(2, 3, 5)}, ValueError, r"mask must broadcast to \(2, 4, 3, 5\)"),
        ({"mask": ones(1, 2, 4, 3, 5)}, ValueError, "mask must broadcast"),
        ({"mask": ones(3, 5, dtype="int64")}, TypeError, "mask must be one of bool, float16"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.0}, TypeError, "window must be an integer"),
        ({"lengths": [5, 6]}, ValueError, r"5 keys of k, but lengths\[1\] is 6"),
        ({"lengths": [-1, 5]}, ValueError, "between 0 and"),
        ({"lengths": [5]}, ValueError, r"lengths must have shape \(2,\)"),
        ({"lengths": ones(2)}, TypeError, "lengths must be integers"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"precision": "best"}, ValueError, "precision must be one of"),
        ({"out": ones(2, 4, 3, 7)}, ValueError, "out must have shape"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        dpa.attention(**{"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 8)} | changes)
