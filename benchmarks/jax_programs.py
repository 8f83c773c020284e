"""The programs as JAX needs them: with no write in place and no boolean index. Others it takes unchanged.

A program that `WRITES` arguments returns their new values and then its result. With `unroll`, loops are
written out.
"""

import jax
import jax.numpy as jnp
from jax import lax

from . import programs

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")  # not TF32, which the other engines do without

unchanged = programs.using(jnp)


def repeat(count, step, state, unroll):
    return lax.fori_loop(0, count, lambda _, state: step(state), state, unroll=unroll)


def jacobi_poisson(u, source, h, sweeps, unroll):
    def sweep(u):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(0.25 * (around + h * h * source[1:-1, 1:-1]))

    return repeat(sweeps, sweep, u, unroll), None


def heat_periodic(u, alpha, steps):
    return repeat(steps, lambda u: unchanged.heat_periodic(u, alpha, 1), u, False)


def lid_driven_cavity(u, v, p, h, dt, viscosity, steps, sweeps, unroll):
    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)

    def around(f):
        return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]

    def step(state):
        u, v, p = state
        ux, uy, vx, vy = ddx(u), ddy(u), ddx(v), ddy(v)
        source = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2

        def sweep(p):
            p = p.at[1:-1, 1:-1].set((around(p) - h * h * source) / 4)
            p = p.at[:, 0].set(p[:, 1])
            p = p.at[:, -1].set(p[:, -2])
            return p.at[0].set(p[1]).at[-1].set(0)

        p = repeat(sweeps, sweep, p, unroll)
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        du = viscosity * (around(u) - 4 * uc) / (h * h) - uc * ux - vc * uy - ddx(p)
        dv = viscosity * (around(v) - 4 * vc) / (h * h) - uc * vx - vc * vy - ddy(p)
        return u.at[1:-1, 1:-1].set(uc + dt * du), v.at[1:-1, 1:-1].set(vc + dt * dv), p

    return *repeat(steps, step, (u, v, p), False), None


def nbody(position, velocity, mass, dt, softening, steps, unroll):
    def step(state):
        position, velocity = state
        offset = position[None, :, :] - position[:, None, :]
        weight = mass * ((offset**2).sum(axis=-1) + softening**2) ** -1.5
        velocity += dt * (offset * weight[:, :, None]).sum(axis=1)
        return position + dt * velocity, velocity

    return *repeat(steps, step, (position, velocity), unroll), None


def kmeans(points, centres, rounds, unroll):
    def step(state):
        labels = ((points[:, None, :] - state[0]) ** 2).sum(axis=2).argmin(axis=1)
        members = jax.nn.one_hot(labels, len(centres), dtype=points.dtype)
        return members.T @ points / members.sum(axis=0)[:, None], labels

    return repeat(rounds, step, (centres, jnp.zeros(len(points), int)), unroll)


def mandelbrot(xs, ys, limit, unroll):
    c = xs + 1j * ys[:, None]

    def step(state):
        z, counts = state
        alive = jnp.abs(z) <= 2
        return jnp.where(alive, z**2 + c, z), counts + alive

    return repeat(limit, step, (jnp.zeros_like(c), jnp.zeros(c.shape, "int32")), unroll)[1]


def mlp_training_step(x, labels, w1, b1, w2, b2, rate):
    n = len(x)
    hidden = jnp.tanh(x @ w1 + b1)
    probability = unchanged.softmax(hidden @ w2 + b2)
    loss = -jnp.log(probability[jnp.arange(n), labels]).mean()
    d_logits = (probability - jax.nn.one_hot(labels, len(b2), dtype=x.dtype)) / n
    d_hidden = (d_logits @ w2.T) * (1 - hidden**2)
    first = w1 - rate * (x.T @ d_hidden), b1 - rate * d_hidden.sum(axis=0)
    return *first, w2 - rate * (hidden.T @ d_logits), b2 - rate * d_logits.sum(axis=0), loss


def rank_two_update(a, u, v, y, alpha):
    a += jnp.outer(u, v) + jnp.outer(v, u)
    x = alpha * (y @ a)
    return a, (x, a @ x)


def radial_profile(image, radius, bins):
    """`jnp.histogram` would search for each bin, where NumPy's works it out."""
    ring, values = (radius * bins).astype(int).ravel(), image.ravel()
    mean = jnp.bincount(ring, values, length=bins) / jnp.bincount(ring, length=bins)
    level = jnp.where((values >= 0) & (values <= 1), jnp.minimum((values * 64).astype(int), 63), 64)
    return mean, jnp.bincount(level, length=64)


def running_statistics(returns, window):
    level = jnp.cumsum(returns, axis=1)
    return (level[:, window:] - level[:, :-window]) / window, (lax.cummax(level, axis=1) - level).max(axis=1)


def sigma_clip(data, sigmas, rounds):
    keep = jnp.isfinite(data)
    for _ in range(rounds):
        centre, spread = data.mean(where=keep), data.std(where=keep)
        keep &= jnp.abs(data - centre) < sigmas * spread
    return jnp.where(keep, data, centre), jnp.count_nonzero(keep)


def logistic_regression(x, y, w, rate, steps, unroll):
    w = repeat(steps, lambda w: unchanged.logistic_regression(x, y, w, rate, 1)[0], w, unroll)
    return unchanged.logistic_regression(x, y, w, rate, 0)


def asian_option(shocks, spot, strike, rate, sigma, dt, unroll):
    def step(state, z):
        price = state[0] * jnp.exp((rate - 0.5 * sigma**2) * dt + sigma * dt**0.5 * z)
        return (price, state[1] + price), None

    start = jnp.full(shocks.shape[1], spot, float), jnp.zeros(shocks.shape[1])
    (_, total), _ = lax.scan(step, start, shocks, unroll=unroll)
    payoff = jnp.exp(-rate * dt * len(shocks)) * jnp.maximum(total / len(shocks) - strike, 0)
    return payoff.mean(), payoff.std() / payoff.size**0.5


PROGRAMS = {name: globals().get(name) or getattr(unchanged, name) for name in programs.PROGRAMS}
