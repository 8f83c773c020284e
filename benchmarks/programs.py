"""Twenty-four ordinary NumPy programs.

`PROGRAMS` maps a name to (function, make), where `make(rng, scale)` gives the arguments. At a scale of 1 each
takes NumPy 20 to 200 ms, and the work grows in proportion to it. A function returns its results or updates
its arguments, so compare both, on fresh copies.
"""

import importlib.util

import numpy as np


def side(length, scale, axes=1):
    """The length of each of `axes` axes that together hold `scale` times as many elements."""
    return max(round(length * scale ** (1 / axes)), min(length, 8))


def normal_cdf(x):
    """Abramowitz and Stegun, 26.2.17."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = 0.3989422804014327 * np.exp(-0.5 * x * x) * series
    return np.where(x > 0, 1 - tail, tail)


def black_scholes(spot, strike, years, rate, sigma):
    spread = sigma * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * sigma**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def make_black_scholes(rng, scale=1):
    n = side(1_000_000, scale)
    return rng.uniform(10, 50, n), rng.uniform(10, 50, n), rng.uniform(0.5, 2, n), 0.05, 0.25


def jacobi_poisson(u, source, h, sweeps):
    for _ in range(sweeps):
        u[1:-1, 1:-1] = 0.25 * (
            u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + h * h * source[1:-1, 1:-1]
        )


def make_jacobi_poisson(rng, scale=1):
    n = side(500, scale, 2)
    return rng.random((n, n)), rng.standard_normal((n, n)), 0.01, 50


def heat_periodic(u, alpha, steps):
    for _ in range(steps):
        laplacian = -6 * u
        for axis in range(3):
            laplacian = laplacian + np.roll(u, 1, axis) + np.roll(u, -1, axis)
        u = u + alpha * laplacian
    return u


def make_heat_periodic(rng, scale=1):
    return rng.random((side(64, scale, 3),) * 3), 0.1, 30


def horizontal_diffusion(field, coefficient):
    """Fourth-order diffusion with a flux limiter, on a field with a halo of two cells."""
    lap = 4 * field[1:-1, 1:-1] - field[:-2, 1:-1] - field[2:, 1:-1] - field[1:-1, :-2] - field[1:-1, 2:]
    east = lap[1:, 1:-1] - lap[:-1, 1:-1]
    east = np.where(east * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, east)
    north = lap[1:-1, 1:] - lap[1:-1, :-1]
    north = np.where(north * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, north)
    return field[2:-2, 2:-2] - coefficient * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])


def make_horizontal_diffusion(rng, scale=1):
    n = side(160, scale, 2)
    return rng.random((n + 4, n + 4, 80)), 0.05 * rng.random((n, n, 80))


def lid_driven_cavity(u, v, p, h, dt, viscosity, steps, sweeps):
    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)

    def around(f):
        return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]

    for _ in range(steps):
        ux, uy, vx, vy = ddx(u), ddy(u), ddx(v), ddy(v)
        source = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2
        for _ in range(sweeps):
            p[1:-1, 1:-1] = (around(p) - h * h * source) / 4
            p[:, 0] = p[:, 1]
            p[:, -1] = p[:, -2]
            p[0] = p[1]
            p[-1] = 0
        uc, vc = u[1:-1, 1:-1], v[1:-1, 1:-1]
        du = viscosity * (around(u) - 4 * uc) / (h * h) - uc * ux - vc * uy - ddx(p)
        dv = viscosity * (around(v) - 4 * vc) / (h * h) - uc * vx - vc * vy - ddy(p)
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv


def make_lid_driven_cavity(rng, scale=1):
    n = side(257, scale, 2)
    u, v, p = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))
    u[1:-1, 1:-1] = 1e-3 * rng.standard_normal((n - 2, n - 2))
    u[-1] = 1
    return u, v, p, 2 / (n - 1), 1e-4 / max(scale, 1), 0.1, 12, 8  # a finer grid needs a shorter step


def nbody(position, velocity, mass, dt, softening, steps):
    for _ in range(steps):
        offset = position[None, :, :] - position[:, None, :]
        weight = mass * ((offset**2).sum(axis=-1) + softening**2) ** -1.5
        velocity += dt * (offset * weight[:, :, None]).sum(axis=1)
        position += dt * velocity


def make_nbody(rng, scale=1):
    n = side(500, scale, 2)
    return (
        rng.standard_normal((n, 3)),
        0.1 * rng.standard_normal((n, 3)),
        rng.uniform(0.5, 1.5, n) / n,
        0.01,
        0.1,
        4,
    )


def pairwise_distances(a, b):
    return np.linalg.norm(a[:, None, :] - b[None, :, :], axis=-1)


def make_pairwise_distances(rng, scale=1):
    return rng.random((side(1500, scale, 2), 3)), rng.random((side(1200, scale, 2), 3))


def kmeans(points, centres, rounds):
    for _ in range(rounds):
        labels = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
        centres = np.array([points[labels == k].mean(axis=0) for k in range(len(centres))])
    return centres, labels


def make_kmeans(rng, scale=1):
    n = max(side(30_000, scale), 200)  # so that no cluster is empty
    true = 4 * rng.standard_normal((8, 4))
    points = true[rng.integers(0, 8, n)] + rng.standard_normal((n, 4))
    return points, true + 0.3 * rng.standard_normal((8, 4)), 5


def mandelbrot(xs, ys, limit):
    c = xs + 1j * ys[:, None]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=np.int32)
    for _ in range(limit):
        alive = np.abs(z) <= 2
        z[alive] = z[alive] ** 2 + c[alive]
        counts += alive
    return counts


def make_mandelbrot(rng, scale=1):
    width, height = side(600, scale, 2), side(500, scale, 2)
    return np.sort(rng.uniform(-2, 0.6, width)), np.sort(rng.uniform(-1.2, 1.2, height)), 30


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def make_softmax(rng, scale=1):
    return (rng.standard_normal((side(8192, scale), 1000), np.float32),)


def mlp_training_step(x, labels, w1, b1, w2, b2, rate):
    n = len(x)
    hidden = np.tanh(x @ w1 + b1)
    probability = softmax(hidden @ w2 + b2)
    loss = -np.log(probability[np.arange(n), labels]).mean()
    probability[np.arange(n), labels] -= 1
    d_logits = probability / n
    d_hidden = (d_logits @ w2.T) * (1 - hidden**2)
    w2 -= rate * (hidden.T @ d_logits)
    b2 -= rate * d_logits.sum(axis=0)
    w1 -= rate * (x.T @ d_hidden)
    b1 -= rate * d_hidden.sum(axis=0)
    return loss


def make_mlp_training_step(rng, scale=1):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    n = side(2048, scale)
    x, labels = normal(n, 784), rng.integers(0, 10, n)
    return x, labels, normal(784, 512) / 28, normal(512) / 100, normal(512, 10) / 23, normal(10) / 100, 0.5


def causal_attention(q, k, v):
    length, width = q.shape[-2:]
    scores = q @ k.swapaxes(-1, -2) / width**0.5
    scores = np.where(np.tril(np.ones((length, length), dtype=bool)), scores, -np.inf)
    return softmax(scores) @ v


def make_causal_attention(rng, scale=1):
    shape = (max(round(2 * scale), 2), 8, side(512, min(scale, 1), 2), 64)
    return tuple(rng.standard_normal(shape, np.float32) for _ in range(3))


def covariance(samples):
    centred = samples - samples.mean(axis=0)
    cov = centred.T @ centred / (len(samples) - 1)
    deviation = samples.std(axis=0, ddof=1)
    return cov, cov / deviation[:, None] / deviation


def make_covariance(rng, scale=1):
    n = side(5000, scale)
    return (rng.standard_normal((n, 500)) + rng.standard_normal((n, 1)),)


def rank_two_update(a, u, v, y, alpha):
    """A symmetric rank-two update, then products from both sides, as in gemver, atax and bicg."""
    a += np.outer(u, v) + np.outer(v, u)
    x = alpha * (y @ a)
    return x, a @ x


def make_rank_two_update(rng, scale=1):
    n = side(2800, scale, 2)
    return rng.random((n, n)), rng.random(n), rng.random(n), rng.random(n), 0.01


def radial_profile(image, radius, bins):
    ring = (radius * bins).astype(np.int64).ravel()
    mean = np.bincount(ring, weights=image.ravel(), minlength=bins) / np.bincount(ring, minlength=bins)
    counts, _ = np.histogram(image, bins=64, range=(0.0, 1.0))
    return mean, counts


def make_radial_profile(rng, scale=1):
    n = max(side(1900, scale, 2), 80)  # so that no ring is empty
    return rng.random((n, n)), rng.random((n, n)), 256


def running_statistics(returns, window):
    level = np.cumsum(returns, axis=1)
    moving_mean = (level[:, window:] - level[:, :-window]) / window
    drawdown = (np.maximum.accumulate(level, axis=1) - level).max(axis=1)
    return moving_mean, drawdown


def make_running_statistics(rng, scale=1):
    return 0.01 * rng.standard_normal((side(1400, scale), 3000)), 20


def table_lookup(x, table, palette):
    """Linear interpolation in a table over [0, 1), then a colour for each value."""
    scaled = x * (len(table) - 1)
    cell = scaled.astype(np.int64)
    fraction = scaled - cell
    return (1 - fraction) * table[cell] + fraction * table[cell + 1], palette[cell % len(palette)]


def make_table_lookup(rng, scale=1):
    return rng.random(side(1_500_000, scale)), rng.random(4097), rng.integers(0, 256, (256, 3), np.uint8)


def sigma_clip(data, sigmas, rounds):
    keep = np.isfinite(data)
    for _ in range(rounds):
        centre, spread = data[keep].mean(), data[keep].std()
        keep &= np.abs(data - centre) < sigmas * spread
    cleaned = data.copy()
    cleaned[~keep] = centre
    return cleaned, np.count_nonzero(keep)


def make_sigma_clip(rng, scale=1):
    data = 5 + rng.standard_t(3, side(2_500_000, scale))
    data[rng.integers(0, data.size, side(1000, scale))] = np.nan
    return data, 3.0, 3


def splitmix_buckets(keys, buckets):
    z = keys + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z, (z % np.uint64(buckets)).astype(np.int32)


def make_splitmix_buckets(rng, scale=1):
    return rng.integers(0, 2**63, side(5_000_000, scale), np.uint64), 1009


def split_step(psi, potential, k2, dt, steps):
    """The nonlinear Schroedinger equation, by split-step Fourier."""
    drift = np.exp(-0.5j * dt * k2)
    for _ in range(steps):
        psi = psi * np.exp(-1j * dt * (potential + np.abs(psi) ** 2))
        psi = np.fft.ifft2(drift * np.fft.fft2(psi))
    return psi, (psi.conj() * psi).real.sum()


def make_split_step(rng, scale=1):
    n = 16 * max(round(24 * scale**0.5), 1)  # small factors suit an FFT
    k = 2 * np.pi * np.fft.fftfreq(n)
    psi = rng.standard_normal((n, n)) + 1j * rng.standard_normal((n, n))
    return psi, rng.random((n, n)), k[:, None] ** 2 + k**2, 0.01, 5


def element_stiffness(gradients, conductivity, weights):
    flux = np.einsum("eij,eqbj->eqbi", conductivity, gradients)
    return np.einsum("q,eqai,eqbi->eab", weights, gradients, flux)


def make_element_stiffness(rng, scale=1):
    n = side(5000, scale)
    return rng.standard_normal((n, 8, 8, 3)), rng.random((n, 3, 3)), rng.random(8)


def nearest_neighbours(queries, corpus, k):
    similarity = queries @ corpus.T
    best = np.argsort(-similarity, axis=1)[:, :k]
    return best, np.take_along_axis(similarity, best, axis=1)


def make_nearest_neighbours(rng, scale=1):
    return rng.standard_normal((side(400, scale), 64)), rng.standard_normal((5000, 64)), 10


def logistic_regression(x, y, w, rate, steps):
    for _ in range(steps):
        p = 1 / (1 + np.exp(-(x @ w)))
        w = w - rate * (x.T @ (p - y)) / len(y)
    margin = x @ w
    return w, np.mean(np.logaddexp(0, margin) - y * margin)


def make_logistic_regression(rng, scale=1):
    n = side(100_000, scale)
    x = rng.standard_normal((n, 50), np.float32)
    y = (x @ rng.standard_normal(50) + rng.standard_normal(n) > 0).astype(np.float32)
    return x, y, np.zeros(50, np.float32), 0.5, 20


def asian_option(shocks, spot, strike, rate, sigma, dt):
    """Monte Carlo, with a row of standard normal draws for each time step and a column for each path."""
    price = np.full(shocks.shape[1], spot)
    total = np.zeros(shocks.shape[1])
    for z in shocks:
        price *= np.exp((rate - 0.5 * sigma**2) * dt + sigma * np.sqrt(dt) * z)
        total += price
    payoff = np.exp(-rate * dt * len(shocks)) * np.maximum(total / len(shocks) - strike, 0)
    return payoff.mean(), payoff.std() / np.sqrt(payoff.size)


def make_asian_option(rng, scale=1):
    return rng.standard_normal((48, side(120_000, scale))), 100.0, 100.0, 0.03, 0.2, 1 / 48


PROGRAMS = {
    "black_scholes": (black_scholes, make_black_scholes),
    "jacobi_poisson": (jacobi_poisson, make_jacobi_poisson),
    "heat_periodic": (heat_periodic, make_heat_periodic),
    "horizontal_diffusion": (horizontal_diffusion, make_horizontal_diffusion),
    "lid_driven_cavity": (lid_driven_cavity, make_lid_driven_cavity),
    "nbody": (nbody, make_nbody),
    "pairwise_distances": (pairwise_distances, make_pairwise_distances),
    "kmeans": (kmeans, make_kmeans),
    "mandelbrot": (mandelbrot, make_mandelbrot),
    "softmax": (softmax, make_softmax),
    "mlp_training_step": (mlp_training_step, make_mlp_training_step),
    "causal_attention": (causal_attention, make_causal_attention),
    "covariance": (covariance, make_covariance),
    "rank_two_update": (rank_two_update, make_rank_two_update),
    "radial_profile": (radial_profile, make_radial_profile),
    "running_statistics": (running_statistics, make_running_statistics),
    "table_lookup": (table_lookup, make_table_lookup),
    "sigma_clip": (sigma_clip, make_sigma_clip),
    "splitmix_buckets": (splitmix_buckets, make_splitmix_buckets),
    "split_step": (split_step, make_split_step),
    "element_stiffness": (element_stiffness, make_element_stiffness),
    "nearest_neighbours": (nearest_neighbours, make_nearest_neighbours),
    "logistic_regression": (logistic_regression, make_logistic_regression),
    "asian_option": (asian_option, make_asian_option),
}

WRITES = {  # the positions of the arguments that they change
    "jacobi_poisson": (0,),
    "lid_driven_cavity": (0, 1, 2),
    "nbody": (0, 1),
    "mlp_training_step": (2, 3, 4, 5),
    "rank_two_update": (0,),
}


def using(library):
    """A copy of this module, in which another array library stands for NumPy."""
    module = importlib.util.module_from_spec(__spec__)
    __spec__.loader.exec_module(module)
    module.np = library
    return module
