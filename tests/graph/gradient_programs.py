"""Seeded random programs on 4 x 4 matrices, each spelled in NumPy and in PyTorch, which gives the gradients.

A step takes two matrices and four indices. It gives a new matrix or a view, or writes into its first operand.
"""

import numpy as np
import torch

import dparrays as dpa
from tests.support import on_device

SIZE = 4
ROWS = np.arange(SIZE)


def _written(a, index, values):
    a[index] = values
    return a


def _added(a, index, values):
    a[index] += values
    return a


def _at(ufunc, reduce):
    def in_numpy(a, b, i):
        ufunc.at(a, i, b.copy())
        return a

    return in_numpy, lambda a, b, i: a.copy_(
        a.clone().scatter_reduce(0, i[:, None].expand(b.shape), b.clone(), reduce)
    )


def _either(step):
    """It has one spelling, given the library."""
    return lambda *operands: step(np, *operands), lambda *operands: step(torch, *operands)


VIEWS = [
    _either(lambda _, a, b, i: a.T),
    _either(lambda _, a, b, i: a[None][0, :, :]),
    _either(lambda _, a, b, i: _written(a, np.s_[1:3, ::2], 2 * b[:2, 1:3])),
    _either(lambda _, a, b, i: _written(a, np.s_[:, 1], b[0, 2] * 1)),
    _either(lambda _, a, b, i: _added(a, np.s_[1:], b[:-1] * 0.5)),
    _either(lambda _, a, b, i: _written(a, (ROWS, i), b[1] * 1)),
    _either(lambda xp, a, b, i: _written(a, b > 0.1, xp.log(b[b > 0.1]))),
    _either(lambda _, a, b, i: a.__imul__(b[2] * 0.5)),
    _at(np.add, "sum"),
    _at(np.multiply, "prod"),
    _at(np.maximum, "amax"),
]
NEW = [
    _either(lambda _, a, b, i: a * b - b),
    _either(lambda _, a, b, i: a[:, :1] * b[2] + b[1, 1]),
    _either(lambda _, a, b, i: a / (1.5 + b**2)),
    _either(lambda xp, a, b, i: xp.tanh(a) + xp.sin(b)),
    _either(lambda xp, a, b, i: xp.exp(-abs(a)) * xp.sqrt(1 + b * b)),
    _either(lambda xp, a, b, i: xp.logaddexp(a, b[0])),
    _either(lambda xp, a, b, i: xp.arctan2(a, 2 + xp.cos(b))),
    _either(lambda xp, a, b, i: (1 + a * a) ** xp.sin(b)),
    _either(lambda xp, a, b, i: xp.maximum(a, b) + a.clip(-0.5, 0.5)),
    _either(lambda xp, a, b, i: xp.where(a > 0.2, b, a * a)),
    _either(lambda _, a, b, i: a @ b / 3),
    _either(lambda _, a, b, i: a @ a.T / 3 + b @ a[0]),
    _either(lambda xp, a, b, i: xp.einsum("ij,jk,k->ik", a, b, a[1]) / 4),
    _either(lambda _, a, b, i: a - b.mean(axis=0) * a.sum(axis=1, keepdims=True)),
    _either(lambda xp, a, b, i: a * xp.amax(b, axis=1, keepdims=True) + b.min()),
    _either(
        lambda xp, a, b, i: (
            a + xp.tanh(b).prod(axis=0) + a.var(correction=1)
            if xp is torch
            else a + np.tanh(b).prod(0) + a.var(ddof=1)
        )
    ),
    _either(lambda xp, a, b, i: xp.cumsum(a, 0) / 2 + xp.cumprod(xp.sin(b), 1)),
    _either(lambda _, a, b, i: a[i] + b[:, i]),
    _either(lambda _, a, b, i: a * b[ROWS, i] + b[i[:, None], i]),
    _either(lambda _, a, b, i: a.reshape(2, 2, 4)[i % 2, :, i].reshape(-1)[:4] + b),
    _either(lambda xp, a, b, i: b + (xp.sqrt(a[a > 0.1]) * b[0, 0]).sum() / 4),
    _either(lambda xp, a, b, i: xp.concatenate([a[2:], b[::2]]) + xp.roll(b, 1, 1)),
    _either(lambda xp, a, b, i: xp.stack([a[k] * b[:, k] for k in range(SIZE)])),
    _either(lambda xp, a, b, i: xp.tril(a) + xp.diagonal(b) + xp.tile(b[:2, 2:], (2, 2))),
    _either(lambda xp, a, b, i: (xp.exp(1j * a) * (b + 2j) / (2 + 1j * b)).imag + abs(a + 1j * b + 1j)),
    _either(lambda xp, a, b, i: a / xp.linalg.norm(b * b + 1, axis=1, keepdims=True)),
    (lambda a, b, i: np.take_along_axis(a, i[:, None], 1) * b, lambda a, b, i: a.gather(1, i[:, None]) * b),
    (lambda a, b, i: a[::-1, ::-1] - b, lambda a, b, i: a.flip(0, 1) - b),
    (lambda a, b, i: np.logaddexp.accumulate(a) + b, lambda a, b, i: a.logcumsumexp(0) + b),
    (lambda a, b, i: np.maximum.accumulate(a, 1) * b, lambda a, b, i: a.cummax(1)[0] * b),
    (
        lambda a, b, i: np.pad(a[1:, 1:], (1, 0), "reflect") + np.pad(b[:2], ((1, 1), (0, 0))),
        lambda a, b, i: a[[2, 1, 2, 3]][:, [2, 1, 2, 3]] + torch.nn.functional.pad(b[:2], (0, 0, 1, 1)),
    ),
]
STEPS = VIEWS + NEW


def _program(chosen, in_torch):
    def program(x, y, index, weights):
        pool = [x * 1, y * 1]
        for step, first, second in chosen:
            a, b = pool[first], pool[second]
            if in_torch and step >= len(
                VIEWS
            ):  # autograd keeps its operands and results, which may be written
                pool.append(STEPS[step][1](a.clone(), b.clone(), index).clone())
            else:
                pool.append(STEPS[step][1](a, b.clone(), index) if in_torch else STEPS[step][0](a, b, index))
        return sum((weight * value).sum() for weight, value in zip(weights, pool[::-1], strict=False))

    return program


def _along(gradient, direction):
    return lambda *arguments: sum((g * d).sum() for g, d in zip(gradient(*arguments), direction, strict=True))


def check(seed, length, order=1):
    """With an `order` of 2, the product of the Hessian and a vector."""
    rng = np.random.default_rng(seed)
    chosen = [(rng.integers(len(STEPS)), at + 1, rng.integers(at + 2)) for at in range(length)]
    chosen = [tuple(map(int, step)) for step in chosen]
    x, y, *weights = rng.standard_normal((5, SIZE, SIZE))
    arguments, direction = (
        (x, y, rng.integers(0, SIZE, SIZE), np.array(weights)),
        rng.standard_normal((2, SIZE, SIZE)),
    )

    tensors = [torch.tensor(a, requires_grad=at < 2) for at, a in enumerate(arguments)]
    ours, loss = (
        _program(chosen, False),
        _program(chosen, True)(*tensors) + 0 * (tensors[0] ** 2 + tensors[1] ** 2).sum(),
    )
    if order == 2:
        ours = _along(dpa.grad(ours, (0, 1)), direction)
        loss = (
            torch.stack(torch.autograd.grad(loss, tensors[:2], create_graph=True)) * torch.tensor(direction)
        ).sum()
    value, found = dpa.value_and_grad(ours, (0, 1))(*map(on_device, arguments))
    expected = torch.stack(torch.autograd.grad(loss, tensors[:2])).numpy()
    np.testing.assert_allclose(float(value), loss.item(), 1e-9, 1e-9, err_msg=str(chosen))
    tolerance = 1e-9 * (1 + np.abs(expected).max())
    np.testing.assert_allclose(
        [*map(dpa.asnumpy, found)], expected, 0, tolerance, equal_nan=False, err_msg=str(chosen)
    )
