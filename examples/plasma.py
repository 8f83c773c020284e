"""The two-stream instability, by particle-in-cell in plain NumPy: two beams of electrons roll up.

Time counts in units of 1 / (plasma frequency), and velocity in the beams' speed.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

import dparrays as dpa

CELLS, WAVES, DT = 256, 2, 0.1
WAVENUMBER, GROWTH_RATE = (3 / 8) ** 0.5, 8**-0.5  # of the fastest mode, by the linear theory of cold beams
LENGTH = WAVES * 2 * np.pi / WAVENUMBER
PICTURED_STEPS = 210, 260, 330, 600
WIDTH, HEIGHT, TOP_SPEED = 600, 300, 3.0
COLOURS = np.array([[255, 140, 40], [40, 150, 255]])  # of the beams


def step(x, v):
    """Moves the electrons, and gives the amplitude of the electric field."""
    place = x * (CELLS / LENGTH)
    cell = place.astype(np.int64)
    left, right, share = cell % CELLS, (cell + 1) % CELLS, place - cell
    electrons = np.bincount(left, 1 - share, minlength=CELLS) + np.bincount(right, share, minlength=CELLS)
    charge = 1 - electrons * (CELLS / len(x))  # the ions stay evenly spread
    field = (np.cumsum(charge) - charge / 2) * (LENGTH / CELLS)  # Gauss's law
    field -= field.mean()
    v -= DT * ((1 - share) * field[left] + share * field[right])
    x[:] = (x + DT * v) % LENGTH
    return np.sqrt(2 * np.mean(field**2))


@dpa.jit
def phase_space(x, v):
    """Pixels, with position across and velocity up, and a colour for each beam."""
    rows = np.clip((0.5 - v / (2 * TOP_SPEED)) * HEIGHT, 0, HEIGHT - 1).astype(np.int64)
    columns = (x * (WIDTH / LENGTH)).astype(np.int64) % WIDTH
    counts = np.zeros((HEIGHT, WIDTH, 2))
    np.add.at(counts, (rows, columns, np.arange(len(x)) % 2), 1)
    light = 1 - np.exp(counts * (-0.2 * WIDTH * HEIGHT / len(x)))
    return np.minimum((light[..., None] * COLOURS).sum(axis=2), 255).astype(np.uint8)


def beams(count):
    """Evenly spaced electrons that move right and left in turn, with a slight warmth and a ripple."""
    x, pairs = np.linspace(0, LENGTH, count, endpoint=False), np.arange(count) // 2
    warmth = 0.15 * (pairs * 0.6180339887 % 1 - 0.5)  # spread more evenly than random numbers, for less noise
    return (x + 1e-3 * np.sin(WAVENUMBER * x)) % LENGTH, np.resize([1.0, -1.0], count) + warmth


def growth_rate(amplitudes):
    """Fitted where the wave has left its start behind, and has not yet trapped the beams."""
    first, last = (np.argmax(np.array(amplitudes) > level) for level in (0.01, 0.2))
    return np.polyfit(DT * np.arange(first, last), np.log(amplitudes[first:last]), 1)[0]


def milliseconds(function, x, v):
    x, v, start = x.copy(), v.copy(), time.perf_counter()
    for _ in range(5):
        function(x, v)
    return (time.perf_counter() - start) / 5 * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("plasma.png"), metavar="OUT.png")
    parser.add_argument("--electrons", type=int, default=1_000_000)
    options = parser.parse_args()
    if options.out.suffix.lower() != ".png" or not options.out.parent.is_dir():
        parser.error(f"{options.out} must end in .png, in a folder that exists")
    if options.electrons < 10_000:
        parser.error("with fewer than 10,000 electrons, noise hides the wave")
    (x, v), fast_step, amplitudes, panels = beams(options.electrons), dpa.jit(step), [], []
    for done in range(1, PICTURED_STEPS[-1] + 1):
        amplitudes.append(fast_step(x, v))
        if done in PICTURED_STEPS:
            panels.append(np.pad(phase_space(x, v), ((2, 2), (2, 2), (0, 0)), constant_values=255))
    Image.fromarray(np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])).save(options.out)
    print(f"The wave grows at a rate of {growth_rate(amplitudes):.3f}. Theory says {GROWTH_RATE:.3f}.")
    ours, plain = (milliseconds(function, x, v) for function in (fast_step, step))
    print(f"A step takes {ours:.1f} ms, and {plain:.1f} ms without dpa.jit.")
    print(f"{options.out}: phase space at times {', '.join(f'{DT * n:g}' for n in PICTURED_STEPS)}")


if __name__ == "__main__":
    main()
