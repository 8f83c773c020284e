"""NumPy's functions, methods, keywords and indices under `jit`, against NumPy itself.

A case is a line of Python on the arrays of `ARRAYS`. All are traced, which checks their types and shapes.
Compiling is slow, so only one in several is run, unless the tests are `--full`.
"""

import re

import numpy as np
import pytest
import scipy.linalg
import torch

import dparrays as dpa
import dparrays.lang as dl
from dparrays.graph.nodes import Foreign
from dparrays.numpy.function import _tracing
from dparrays.numpy.objects import leaves
from dparrays.numpy.tracer import Lessons, Tracer
from tests.graph.agreement import assert_agrees, assert_same, moved, plainly
from tests.support import DEVICE, FULL, Guarded, on_device

rng = np.random.default_rng(0)
ARRAYS = {
    "x": rng.standard_normal((5, 7)),
    "y": rng.standard_normal((5, 7)),
    "v": rng.standard_normal(7),
    "q": rng.standard_normal((7, 7)),
    "c": rng.standard_normal((4, 5, 7), "float32"),
    "h": rng.standard_normal((5, 7)).astype("float16"),
    "n": np.where(rng.random((5, 7)) < 0.3, np.nan, rng.standard_normal((5, 7))),
    "z": rng.standard_normal((5, 7)) + 1j * rng.standard_normal((5, 7)),
    "w": rng.standard_normal((7, 2), "float32").view("complex64")[:, 0],
    "i": rng.integers(-5, 5, 7),
    "k": rng.integers(0, 5, (5, 7), "int32"),
    "u": rng.integers(0, 256, (5, 7), "uint8"),
    "m": rng.random((5, 7)) < 0.5,
    "r": np.array([True, False, True, True, False]),
    "s": 0.75,
}
CREATION = """
a = np.zeros((5, 7)); a[1:] = x[:-1]; a[0, 0] = 2; a
a = np.ones(7, 'float32'); b = a[::2]; a += v; a, b
a = np.empty((2, 7), order='F'); a[0], a[1] = v, -v; a
a = np.full((5, 7), s); a *= x; a, np.full(3, v[0]), np.full((2, 7), v, 'float32')
a = np.hanning(7); a *= v; a
a = np.random.default_rng(0).random(7); a += v; a
a = np.arange(6).reshape(2, 3); np.random.default_rng(0).shuffle(a); x[:2, :3] * a
a = np.zeros(3); a[1] = 2; b = v[: int(a.sum())] if a[1] > 0 else 0; a[0] = v[0]; a, b
a = np.zeros_like(x, int, shape=(2, 7)); a[1] = i; a.shape = -1; a
a = np.eye(7); a[0] = v; np.fill_diagonal(a, 3); a
np.fill_diagonal(q, v); np.diag(v) + np.diag(v[1:], 1), np.trace(q), np.diag(q) * 2
np.array([v[0], 1, s]), np.array([[v, -v]], 'float32'), np.asarray(x) is x, np.array(x.sum())
np.sum([x, y], 0), np.max([v[0], v[1]]), np.maximum.reduce([x, y]), np.take([1.5, 2, 3, 4, 5], i)
np.linspace(0, s, 7) * v, np.linspace(v[0], v[1], 4, endpoint=False), np.arange(s, 3)
a, b = np.meshgrid(v, x[:, 0]); a * b, np.mgrid[:5, :7][0] + x, np.indices((5, 7))[1] * x
np.fromfunction(lambda a, b: a * v - b, (5, 7)), np.ascontiguousarray(x.T), np.identity(7) * v
[v[j] * 2 for j in np.arange(3)], x.reshape(np.array([7, 5])), np.arange(3).tolist()
np.arange(20000) * i[0], np.arange(-3, 3, 2e-4) * s, np.linspace(-1, 1, 20001) == 0, np.eye(200, k=1)
a = np.arange(20000.0) ** 2; v * float(a[3]), v[: (a < 9).sum()]
"""
INDEXING = """
x[i], x[:, i], x[i, i], x[i[:, None], i], x[..., [0, -1]], x[None, 1:, i], x[k[:, :2], 3]
c[i % 4, :, i], c[0, :, i], c[:, i, ..., None], c[:, i, i], c[np.ix_([0, 2], i, i)], c[[], 1]
x[i[0]], x[i[0], i[1]], x[:, v.argmax()] * 2, v[np.array(2)], v[u % 7], x[np.arange(5), k[:, 0]]
row = x[v.argmin() % 5]; row += 1; x[i[0], i[1]] = 7; row
np.take(x, i), x.take(k, 1), np.take(v, 9 * i, mode='wrap'), np.take(v, 9 * i, mode='clip')
np.take_along_axis(x, k, 0), np.take_along_axis(x, i, None), np.searchsorted(np.linspace(-1, 1, 9), x)
x[i] = q; y[:, i] += 1; c[i % 4, 1:, i] = 0; x[[0, 1], [2, 3]] = 5, 6; None
np.put_along_axis(x, k[:2], 9, 0); np.put(y, i, v); q.flat[::8] = 1; x.flat[3]
np.add.at(x, (k, i), y); np.subtract.at(v, i, 1); np.maximum.at(y, i, q); np.add.at(k, (0, i), 1)
np.bincount(k.ravel(), minlength=6), np.bincount(k[0], v, 5), np.bincount(k[m], x[m], minlength=5)
np.histogram(x, 4, (-1, 1)), np.histogram(x, [-2, 0, 0.5, 3], weights=y), np.histogram(c, density=True)
np.histogram(x[m], 3), np.histogram(u, 5, (0, 255)), np.histogram(x, np.cumsum(abs(v)))
x[np.array([True, False, True, False, False])], x[np.tri(5, 7, dtype=bool)], x[np.triu_indices(5)]
"""
MASKS = """
x[m] = 0; y[y > 0] = np.sqrt(y[y > 0]) * s; n[~np.isnan(n)] += 1; u[m] //= 2; None
x[r] = v; y[r, 1:] *= 2; c[:, m] = c[0][m]; q[:, v > 0] = v[:, None]; c[0, r, 2] = 4; None
x[m] = np.arange(SELECTED); y[r] = [*v]; None
x[m].sum(), x[m].mean(), x[m].std(ddof=1), x[m].max(), k[m].min(), k[m].prod(), m[x > 0].all()
x[r].mean(0), x[r].var(0, keepdims=True), x[r].sum(1).max(), c[:, m].sum(1), c[:, r].max((0, 1))
(x[r] * y[r, 0][:, None] + v).sum(0), x[r][:, 2].sum(), x[m][x[m] > 0].sum(), x[r].argmax(1).sum()
c[c > 0].sum() / c[c > 0].size, x[r].shape, x[x > 9].sum(), x[x > 9].mean(), h[m].mean(), x[m].size > 0
x[m] @ y[m], x[r].T @ y[r], (x[r] @ v).sum(), np.linalg.norm(x[r]), np.linalg.norm(x[r], axis=1).mean()
x[m] = np.where(y[m] > 0, y[m], 0).clip(0, 1).astype('float32'); np.nanmax(n[m]), np.ptp(x[m])
part = x[m]; part += 1; part[part < 0.5] = 0; y[m] = part; np.count_nonzero(part)
j = np.where(m, k, 99); x[m] = v[j[m]]; y[j[m], 0] = x[m]; np.add.at(v, j[m], 1)
x[np.where(m)] = 1; y[np.nonzero(r)[0]] -= 1; x[np.nonzero(y > 0)].sum(), x[r, k[r, 0]].sum()
a, b = np.nonzero(m); q[a, b] = 2; q[b, a] += x[a, b]; b -= 1; y[a, b] = 0; np.add.at(k, np.where(m), 1)
np.divide(x, y, out=x, where=m); np.copyto(y, v, where=~m); np.putmask(k, m, 9); None
x.sum(1, where=m), x.mean(where=r[:, None]), x.max(0, where=m, initial=-1), x.std(where=m), m.all(0, where=m)
"""
REDUCTIONS = """
x.prod(0), u.prod(1), m.sum(0), x.sum(initial=2), u.max(initial=250), x[:0].min(0, initial=1)
x.argmax(), x.argmin(1, keepdims=True), u.argmax(0), m.argmax(1), n.argmax(1), np.count_nonzero(k, 0)
np.nansum(n), np.nanmean(n, 0), np.nanstd(n, 1, ddof=1), np.nanmax(n, 0), np.nanprod(n), np.nanargmin(n)
np.nanmin(n * np.nan, 1), np.nanvar(n[:1], 0, ddof=1), np.nancumsum(n, 1), np.nanmean(k)
x.cumsum(), np.cumprod(x, 0), u.cumsum(1), m.cumsum(0), np.cumsum(c, -1, 'float64'), np.minimum.accumulate(u)
np.cumsum(x.T, 0) % 19 - 9, np.cumsum(c.T, 1) * 2
np.add.reduce(x), np.logical_or.reduce(m, 1), np.fmax.reduce(n, None), np.multiply.outer(v, x), np.ptp(x, 0)
np.linalg.norm(x), np.linalg.norm(x, 1, 0), np.linalg.norm(v, np.inf), np.linalg.norm(c, 3, 1, True)
np.average(x, 1, v), np.average(x, weights=abs(y)), np.cov(x), np.corrcoef(x), np.trapezoid(x, v)
np.sum(x, 0, out=v); np.allclose(x, y), np.array_equal(x, x), c[0, 0, 0] * x.sum().item(), np.divmod(k, 3)
"""
PRODUCTS = """
c @ x.T, c @ c.mT, v @ q, k @ k.T, m @ m.T, np.dot(c, q), x.dot(2), np.inner(x, y), np.vdot(x, y)
np.outer(v, x), np.tensordot(c, x), np.tensordot(c, x, (1, 0)), np.kron(x, v), np.cross(x[:, :3], y[:, :3])
np.einsum('ij,kj->ik', x, y), np.einsum('...j,j', c, v), np.einsum('ii', q), np.einsum(x, [0, 1], v, [1])
np.einsum('ii->i', q)[:] += 1; x @= q; np.linalg.matrix_power(q, 3), np.linalg.multi_dot([x, q, v])
np.vecdot(x, y), np.linalg.vector_norm(x, axis=0), np.polyval(v, x), np.polyval([1, 2, 3], x)
"""
MOVING = """
np.roll(x, 2, 1), np.roll(x, -3), np.roll(c, (1, 9), (0, 2)), np.roll(v, 7), np.fft.fftshift(x)
np.diff(x), np.diff(u, 2, 0), np.diff(v, prepend=0), np.gradient(x, 0.5), np.append(v, s)
np.tile(v, (2, 2)), np.tril(x), np.triu(c, 1), np.repeat(v[:3], [1, 0, 2]), np.resize(v, (2, 9))
np.hstack([x, k]), np.vstack((x, v)), np.dstack([x, y]), np.column_stack([v, i]), np.stack([x, y], -1)
np.block([[x, y], [y, x]]), np.r_[v, 0], np.c_[v, i], np.clip(k, 1, 3, k), np.bincount([0, 2], v[:2])
np.rot90(x), np.fliplr(x), np.hsplit(x, [2]), np.atleast_3d(v), x.reshape(7, 5, order='F'), x.T.ravel('K')
np.lib.stride_tricks.sliding_window_view(x, 3, 1).sum(-1), np.diagonal(c, 1, 1, 2) * 1
np.select([x > 1, x < 0], [x, y], 3), np.nan_to_num(n), np.isclose(x, y, 1), np.sinc(x), [*zip(v, i * 2)]
"""
COMPLEX = """
z * w + 1j, z / w, x - z, 2 / z, z / 3, z**2, z**-3, z**0.5, w * 2j * s, -z.conj(), (1 + 2j) * x
abs(z), np.angle(z), np.exp(z), np.log(z), np.sin(z), np.cosh(z), z == z.T.T, np.isfinite(z), z.round(1)
z**1.5, 2**z, (z * m) ** (z * r[:, None]), np.sqrt(z), np.cos(z), np.sinh(z), np.reciprocal(z)
z.real += 1; z.imag[0] = v; z[1, ::2] = 2j; w *= w; z.T, z.real, z[0, 0], z[0, 0].imag
z[m] = z[m] ** 2; np.add.at(w, i, 1j); z[i], np.where(m, z, 0), np.roll(z, 1, 0), np.pad(w, 1)
z.sum(0), z.mean(), z.std(), z[m].mean(), z.cumsum(1), np.linalg.norm(z), z.astype('complex64'), z.any()
z @ z.T.conj(), x @ w, np.vdot(w, w), np.einsum('ij,j,ij', z, w, z), np.outer(w, v)
a = np.zeros(7, complex); a[1:] = w[1:] * np.exp(1j * np.arange(6)); a, np.array([w[0], 1])
"""
LEFT = """
np.sort(x, 0), x.argsort(), np.median(x), np.percentile(x, [10, 50], 1), np.partition(v, 3)[3]
np.fft.fft(x), np.fft.irfft(np.fft.rfft(c) * 2), np.fft.ifft2(z.T).real, np.fft.fft(w[::2], 8)
np.linalg.solve(q, v), np.linalg.inv(q) @ q, np.linalg.svd(x, False).S, np.linalg.slogdet(q)
np.linalg.cholesky(q @ q.T), np.linalg.eigvalsh(q + q.T), np.linalg.norm(x, 2), scipy.linalg.expm(q)
x.sort(); np.interp(y, x[0], v), np.convolve(v, [1, 2], 'same'), np.pad(x, 1, 'mean'), np.isin(k, [1, 2])
np.tanh(z), z.prod(0), np.gcd(k, 6), np.frexp(x), np.bitwise_xor.reduce(u), np.add.reduceat(v, [0, 3])
np.roll(x, i[0], 1), scipy.linalg.cho_solve(scipy.linalg.cho_factor(q @ q.T), v), scipy.linalg.lu(q)
np.median(x[m]), x[m].argmax(), x[m][0], np.r_[v, 0:3], np.delete(x, 1, 0), np.digitize(x, [-1, 0, 1])
"""
OURS = "\n".join([CREATION, INDEXING, MASKS, REDUCTIONS, PRODUCTS, MOVING, COMPLEX])
CASES = [(line, lines is LEFT) for lines in (OURS, LEFT) for line in lines.splitlines() if line]


def function_of(case):
    """With its arguments. The case's last statement is its result."""
    names, scope = [name for name in ARRAYS if re.search(rf"(?<![\w.']){name}\b(?!=)", case)], {}
    *statements, result = case.split("; ")
    source = f"def function({', '.join(names)}): {'; '.join([*statements, f'return {result}'])}"
    exec(source, {"np": np, "SELECTED": int(ARRAYS["m"].sum()), "scipy": scipy, "__name__": __name__}, scope)
    return scope["function"], tuple(ARRAYS[name] for name in names)


@pytest.mark.parametrize(("case", "is_left"), CASES)
def test_a_case_traces_to_numpys_types_and_shapes(case, is_left):
    function, arguments = function_of(case)
    lessons = Lessons(most_known=1 << 20 if "float(a[3])" in case else Lessons.most_known)
    with _tracing(tracer := Tracer((function, moved(arguments), {}), None, lessons, {})):
        results = [*leaves(tracer.run())]
        for ours, theirs in zip(results, plainly(function, arguments), strict=False):
            assert (ours.__class__, np.shape(ours)) == (type(theirs), np.shape(theirs))
            assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", getattr(ours, "dtype", None))
    assert any(isinstance(node, Foreign) for node in tracer.graph.nodes) == is_left


@pytest.mark.parametrize("case", [case for case, _ in CASES[:: 1 if FULL else 4]])
def test_a_case_gives_numpys_values(case):
    assert_agrees(*function_of(case))


@pytest.mark.parametrize(
    "case",
    [
        "np.histogram(x[x > 9], 3), np.histogram(k[k > 9], 2), np.histogram(k[m], 2)",
        "a = y > 9; x[a] = v[:0]; y[a] = v[:0][k[a]]; np.add.at(v[:0], k[a], 1); y[0, 0] = 1; None",
        "x[:0][k[:0, :1], i + 9], x[k[:0, :1], i + 99]",
    ],
)
def test_a_mask_may_select_nothing(case):
    assert_agrees(*function_of(case))


def test_pythons_numbers_keep_their_own_arithmetic():
    case = "a, b = np.allclose(x, x), i[0].item(); a + a, ~a, a & a, abs(b), b > 0, s * b, np.add(b, 1)"
    assert_agrees(*function_of(case))


def test_a_selections_other_axes_take_arrays_of_indices():
    case = "a = x[r, :][:, [6, 5, 4, 3, 2, 1, 0]]; a[:, [0, 2]] = y[r, :2]; x[r] = a; c[:, m][i % 4].sum(1)"
    assert_agrees(*function_of(case))


def test_an_inverse_root_at_minus_infinity_and_zero():
    assert_agrees(lambda x: x**-0.5, [np.array([-np.inf, -0.0, 0.0, -1.0, 4.0, np.inf])])


def test_large_sorts_and_transforms_are_shared_among_threads():
    def function(a):
        half, both = np.fft.rfft2(a), np.fft.fftn(a, (9, 70), (0, 2), "ortho")
        back = (
            np.fft.irfft2(half, a.shape[1:]),
            np.fft.irfftn(half),
            np.fft.ifft(both, axis=0),
            np.fft.rfft(a, 50, 1),
        )
        return half, both, *back, np.sort(a.T, 1), a.argsort(0, kind="stable"), np.sort(a, None)

    for dtype in "float32", "float64":
        assert_agrees(function, (np.random.default_rng(0).standard_normal((30, 41, 65), dtype),))


def spectrum(z, x):
    return np.fft.fft(z), np.sort(x + x, 0).T, z[::-1]


@pytest.mark.skipif(bool(DEVICE), reason="for the CPU")
@pytest.mark.parametrize("move", [np.asarray, on_device, lambda a: on_device(a).get_array()])
@pytest.mark.parametrize("reads_host_memory", [True, False])
def test_a_librarys_results_come_back_as_the_callers_kind(move, reads_host_memory, pretend, monkeypatch):
    pretend(reads_host_memory)
    given = moved((ARRAYS["z"], ARRAYS["x"]), move)
    if move is not np.asarray:
        monkeypatch.setattr(
            dpa.arrays.DESCRIBERS[type(given[0])](given[0])[1].place, "reads_host_memory", reads_host_memory
        )
    explanation = assert_agrees(spectrum, (ARRAYS["z"], ARRAYS["x"]), move)
    assert {type(y) for y in dpa.jit(spectrum)(*given)} == {type(given[0])}
    assert {call.reason for call in explanation.left} == {
        f"it runs in {'numpy' if reads_host_memory else 'dpnp'}"
    }


def test_tensors_may_be_complex_and_go_through_numpy():
    def function(z):
        return np.fft.fft(z), z + z

    z = torch.tensor(ARRAYS["z"], device="cuda" if "cuda" in str(DEVICE) else "cpu")
    for found, expected in zip(dpa.jit(function)(z.conj()), function(ARRAYS["z"].conj()), strict=True):
        assert (type(found), found.device) == (torch.Tensor, z.device)
        assert_same(found, expected)


def test_complex_arithmetic_at_special_values_and_extreme_sizes():
    parts = [0.0, -0.0, 1.5, -2.0, 1e300, -1e-300]
    z = np.array([complex(a, b) for a in parts for b in parts])
    found = dpa.jit(lambda a, b: (a / b, np.sqrt(a), abs(a)))(on_device(z), on_device(z[::-1].copy()))
    for ours, theirs in zip(
        found, plainly(lambda a, b: (a / b, np.sqrt(a), abs(a)), (z, z[::-1])), strict=False
    ):
        np.testing.assert_allclose(dpa.asnumpy(ours), theirs, 1e-14)


@pytest.mark.parametrize("function", [np.exp, lambda z: z**2, *[np.sin, np.cos, np.sinh, np.cosh] * FULL])
def test_complex_functions_overflow_only_where_numpys_do(function):
    parts = [0.0, 1.5, 709.9, -711.0, 1e-200, np.inf, -np.inf, np.nan]
    z = np.array([complex(a, b) for a in parts for b in parts])
    found, expected = dpa.asnumpy(dpa.jit(function)(on_device(z))), plainly(function, (z,))[0]
    if function not in (np.exp, np.sin, np.cos, np.sinh, np.cosh):  # without FMA, a product gives inf - inf
        found, expected = (np.where(abs(z.real) == abs(z.imag), 0, y) for y in (found, expected))
        assert dpa.asnumpy(dpa.jit(function)(on_device(np.full(z.shape, 1e200 + 1e200j))))[0].real == -np.inf
    has_signs = np.repeat(~np.isnan(expected), 2)  # C leaves open that of an infinity beside NaN
    found, expected = (np.where(has_signs, y.view(float), abs(y.view(float))) for y in (found, expected))
    np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x[k].shape,
        lambda x, k: x[k][:0],
        lambda x, k: x[:, :0][k],
        lambda x, k: x[k[0]].ndim,
        lambda x, k: np.add.at(x.copy(), k, 1),
    ],
)
def test_a_bad_index_is_an_error_even_if_its_result_is_empty_or_unused(function):
    jitted, x = dpa.jit(function), on_device(np.ones((3, 2)))
    jitted(x, on_device(np.array([2, 0])))
    with pytest.raises(IndexError):
        jitted(x, on_device(np.array([3, 0])))


def test_large_new_arrays_are_neither_stored_nor_read():
    def function(x):
        a, b = np.meshgrid(np.arange(len(x)), np.arange(len(x)))
        return np.where(np.tril(np.ones(x.shape, bool)), x, np.full(x.shape, 2.0)) + np.eye(len(x)) * (a - b)

    explanation = dpa.explain(dpa.jit(function), on_device(np.ones((1000, 1000))))
    assert explanation.constant_bytes + explanation.arena_bytes < 100_000


def test_a_function_may_make_its_arrays_with_the_class_or_hand_them_to_any_library():
    def by_class(x):
        a = np.ndarray(x.shape, dtype=x.dtype)
        a[...] = x + x
        return a, type(a) is np.ndarray and isinstance(x, np.ndarray)

    assert_agrees(by_class, (ARRAYS["x"],))
    assert_same(dpa.jit(lambda x: x + dpa.freeze(np.ones(7)))(on_device(ARRAYS["x"])), ARRAYS["x"] + 1)


def test_new_floats_in_new_arrays_and_complex_numbers_are_read_on_each_call(traces):
    def function(v, s, c):
        return np.full(7, s) * v + c * (1j * s)

    jitted = dpa.jit(function)
    for s, c in (0.5, 1j), (2.0, 3 - 1j), (3.0, 2j), (4.0, -1j):
        assert_same(jitted(on_device(ARRAYS["v"]), s, c), function(ARRAYS["v"], s, c))
    assert len(traces) == 2  # a complex number is a constant until it changes


def reads_then_writes(a, table, index):
    a[0] = 1
    a[1:] = table[index]


def scatters(a, table, index):
    a[0] = 1
    a[index] = table[1:]
    table += 1


@pytest.mark.parametrize("function", [reads_then_writes, scatters])
def test_a_bad_index_is_an_error_and_the_writes_stop_where_numpys_do(function):
    jitted = dpa.jit(function)
    for wrong in 7, -8, 2**40, -(2**63):
        arguments = ARRAYS["v"].copy(), ARRAYS["x"][0].copy(), np.array([0, 1, wrong, 2, -7, 3])
        guarded = [Guarded(a, "first", 0) for a in arguments]
        with pytest.raises(IndexError, match="within its axis"):
            jitted(*(g.array for g in guarded))
        with pytest.raises(IndexError):
            function(*arguments)
        for g, expected in zip(guarded, arguments, strict=True):
            assert_same(g.array, expected)
            g.assert_guards_intact()


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("x[[0, 5]]", IndexError),
        ("x[i, [0, 1]]", IndexError),
        ("v[:0][k[m]].sum()", IndexError),
        ("x[m] = v[:0]; None", ValueError),
        ("x[v]", IndexError),
        ("x[i, i, i]", IndexError),
        ("x[v > 0]", IndexError),
        ("x[i] = v[1:]; None", ValueError),
        ("np.array([v, v[1:]])", ValueError),
        ("x.max(where=m)", ValueError),
        ("np.linalg.solve(x, v)", np.linalg.LinAlgError),
        ("np.linalg.inv(q * 0)", np.linalg.LinAlgError),
        ("x[x > 9].max()", ValueError),
        *[("np.bincount(i, minlength=5)", ValueError), ("x[m] = v; None", ValueError)] * FULL,
        *[("np.nanargmax(n * np.nan)", ValueError), ("np.average(v, weights=v * 0)", ZeroDivisionError)]
        * FULL,
    ],
)
def test_numpys_errors_are_raised(case, error):
    function, arguments = function_of(case)
    for attempt in (lambda: plainly(function, arguments), lambda: dpa.jit(function)(*moved(arguments))):
        with pytest.raises(error):
            attempt()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, k: x[x > 0], "length of `a.mask.`.*numpy.where"),
        (lambda x, k: len(x[x > 0]), "length of `a.mask.`"),
        (lambda x, k: np.sort(x[x > 0]).sum(), "length of `a.mask.`"),
        (lambda x, k: (x[x > 0] + x[x > 1]).sum(), "different masks"),
        (lambda x, k: (x[x > 0] + x[:2]).sum(), "length of `a.mask.`"),
        (lambda x, k: np.corrcoef(x[x > 0], x), "length of `a.mask.`"),
        (lambda x, k: np.asarray_chkfinite(x), "cannot take a traced array"),
        (lambda x, k: np.float32(x[0]), "`astype` converts"),
        (lambda x, k: np.unique(k), "numpy.unique's result depends on the data"),
        (lambda x, k: np.linalg.eigvals(np.outer(x, x)), "complex depends on the data"),
        (lambda x, k: np.bincount(k), "give a `minlength`"),
        (lambda x, k: np.bincount(k, minlength=2), "give a `minlength`"),
        (lambda x, k: np.delete(x, k), "numpy.delete's result depends on the data"),
        (lambda x, k: np.repeat(x, k), "data of a traced array"),
        (lambda x, k: x[: k[0]], "data of a traced array"),
        (lambda x, k: np.apply_along_axis(np.sum, 0, x), "would call a function"),
        (lambda x, k: np.random.default_rng(0).permutation(x), "cannot take a traced array"),
        (lambda x, k: np.place(x, x > 0, 1), "writes into an operand"),
        (lambda x, k: np.divide.at(x, k, 2), "numpy.divide.at"),
    ],
)
def test_what_depends_on_the_data_is_refused_with_its_line_and_cure(function, cause):
    place = re.escape(f"{__file__}, line {function.__code__.co_firstlineno}:")
    with pytest.raises(TypeError, match=f"(?s){cause}.*{place}"):
        dpa.jit(function)(on_device(ARRAYS["v"]), on_device(ARRAYS["k"][0]))


GAIN = 2.0


@dl.kernel
def scaled_sum(item, out, a, factor):
    at = item.get_id(0)
    out[at] = GAIN * factor * (a[at] + a[at + 1])


def with_a_kernel(v, s):
    out = np.zeros(6)
    dl.call_kernel(scaled_sum, dl.Range(6), out, v + v, s)
    return out + out


def test_a_users_kernel_is_one_more_launch(monkeypatch):
    jitted, v = dpa.jit(with_a_kernel), ARRAYS["v"]
    for gain, s in (2.0, 0.5), (2.0, 3.0), (5.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(jitted(on_device(v), s), 4 * gain * s * (v[:-1] + v[1:]))
    assert not dpa.explain(jitted, on_device(v), 0.5).left
    with pytest.raises(TypeError, match="overlaps another"):
        dpa.jit(lambda v: dl.call_kernel(scaled_sum, dl.Range(6), v[1:], v, 1.0))(on_device(v))
    a = on_device(np.stack([v, v]))
    dpa.jit(lambda a: dl.call_kernel(scaled_sum, dl.Range(6), a[0], a[1], 1.0))(a)
    assert_same(a[0, :6], 5 * (v[:-1] + v[1:]))


def test_a_selection_from_one_element_may_go_to_the_library():
    assert_agrees(lambda x: np.median(x[x > 0]), [np.ones(1)])
