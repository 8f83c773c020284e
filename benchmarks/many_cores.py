"""A simulation: how well the tasks of whole models fill many cores. `python -m benchmarks.many_cores`.

Each model is planned, with frozen weights, for CPUs that exist only as descriptions. No kernel is compiled.

- A launch takes a cycle for every two vector multiply-adds (more in narrow tiles), and for every 10 bytes of
  its operands.
- That time is divided among its tasks by their sizes, where a product's tasks count their padding too.
- The first core to be free takes the next task, and a launch ends with its last task.
- Efficiency is the time on one core, over the cores times the time on all.

So it counts idle cores, and work that a finer cut pads. It leaves out what a real machine adds: waking the
cores, their shared memory bandwidth, operands that several of them fetch or transform, and the steps that
stay with PyTorch. Real efficiency is lower.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import math
from unittest import mock

import numpy as np

from dparrays.backends.place import Place
from dparrays.kernels.blocks.gemm.cpu import kernel as gemm
from dparrays.planning import threads
from dparrays.planning.plan import COUNTERS, SCRATCH, TABLES, DeviceInfo, round_up

NAMES = "resnet50", "unet", "bert-base"
CORES = 8, 16, 32, 64, 128
VECTORS = {"AVX2": (32, 512 << 10), "AVX-512": (64, 1 << 20)}  # bytes of a register, and of a core's cache
_MULTIPLY_ADDS_A_CYCLE, _BYTES_A_CYCLE = 2, 10


def described(cores, vectors):
    return DeviceInfo(f"{cores} cores", "cpu", cores, *VECTORS[vectors], True, 8192, 32 << 10, 16)


def _lengths(total, each):
    return [min(each, total - first) for first in range(0, total, each)]


def _matmul_tasks(rows, m):
    groups, panels, _, depth, nr = m.b.panels.shape
    heights = _lengths(math.prod(rows.batch) * rows.length, m.sums.shape[1] - 1)
    return [round_up(height, 2) * depth * nr for height in heights for _ in range(panels)] * groups


def _convolution_tasks(layer, own):
    is_winograd = hasattr(own, "u")
    groups, panels, *panel = (own.u if is_winograd else own.weights).shape
    outputs = (1, *own.inputs.outputs) if is_winograd else (1, 1, 1, 1)  # of a row of the GEMM
    axes = zip(layer.tiling.positions, layer.tiling.size, outputs, strict=True)
    tiles = itertools.product(
        *([math.ceil(n / unit) for n in _lengths(total, each)] for total, each, unit in axes)
    )
    return [round_up(math.prod(tile), 2) * math.prod(panel) for tile in tiles for _ in range(panels)] * groups


def _multiply_adds(launch):
    """Of each task, or None for a launch that only streams."""
    name = launch.kernel.origin.__name__
    if name == "convolve_narrow":
        each = (
            launch.sizes.weights.size // launch.sizes.weights.shape[0] * math.prod(launch.sizes.tiling.size)
        )
        return [each] * launch.tasks
    count = {"matmul": _matmul_tasks, "convolve_tiles": _convolution_tasks}.get(name)
    return count and count(*launch.arguments, launch.sizes)


def cycles(launch, device):
    """Until its last task ends."""
    operands = {
        (t.buffer, t.offset): t for t in launch.tensors if t.buffer not in (SCRATCH, TABLES, COUNTERS)
    }
    is_packed = any(buffer.startswith("packed") for buffer, _ in operands)
    moved = sum(t.size * t.itemsize for t in operands.values() if not (is_packed and t.buffer == "weight"))
    sizes, time = _multiply_adds(launch), moved / _BYTES_A_CYCLE
    workers = min(launch.groups, device.compute_units)
    if not sizes:
        tasks = launch.tasks or launch.groups
        return time * math.ceil(tasks / workers) / tasks
    ends = [0] * workers
    for size in sizes:
        heapq.heapreplace(ends, ends[0] + size)
    own, lanes = launch.sizes, device.vector_bytes // 4
    panels = own.u if hasattr(own, "u") else own.weights if hasattr(own, "weights") else own.b.panels
    slowness = gemm.time_of_a_multiply_add(max(panels.shape[-1] // lanes, 1))  # of a narrow tile
    return max(ends) * (time / sum(sizes) + slowness / lanes / _MULTIPLY_ADDS_A_CYCLE)


class _PlannedError(BaseException):
    """Ends a model's call at its first launch."""


class _Described(Place):
    reads_host_memory, capacity, largest_array = True, 1 << 40, 1 << 40

    def __init__(self):
        self.info, self.label, self.device, self.launches = described(1, "AVX2"), "described", "described", []

    def bind(self, launches, held=None, others=()):
        return lambda addresses: None

    def bind_repeated(self, launches, held=None):
        def stop(_addresses):
            raise _PlannedError

        self.launches += [launch for launch, _ in launches]
        return stop

    def allocate(self, size):
        memory = np.empty(size, np.uint8)  # whose pages are never touched
        return memory, memory.ctypes.data

    def upload(self, host):
        return host, host.ctypes.data

    def _nothing(self, *_):
        pass

    empty = asarray = asnumpy = download = clear = synchronize = await_operands = _nothing


@functools.cache
def _cycles_of_launches(name):
    """For each CPU, the cycles of each kind of launch."""
    import torch

    from .models import build

    (model, x), place, found = build(name), _Described(), {}
    compiled = torch.compile(model, backend="dparrays", options={"freeze": True}, dynamic=False)
    with mock.patch("dparrays.backends.default_place", return_value=place), torch.no_grad():
        for number, (vectors, cores) in enumerate(itertools.product(VECTORS, (1, *CORES))):
            place.info, place.launches = described(cores, vectors), []
            # A program is kept for each limit on threads, so a new limit makes the model plan again.
            with (
                mock.patch.object(threads, "allowed", return_value=number + 1),
                contextlib.suppress(_PlannedError),
            ):
                compiled(x)
            times = found[vectors, cores] = collections.Counter()
            for launch in place.launches:
                times[launch.kernel.origin.__name__] += cycles(launch, place.info)
    return found


def efficiencies(name, vectors=None):
    """By the count of cores. Without `vectors`, it is the lower one of AVX2 and AVX-512."""
    times = {cpu: kinds.total() for cpu, kinds in _cycles_of_launches(name).items()}
    kinds = [vectors] if vectors else VECTORS
    return {cores: min(times[v, 1] / times[v, cores] / cores for v in kinds) for cores in CORES}


def main():
    print(f"{'Simulated efficiency':22}", *(f"{cores:5}" for cores in CORES), "  most idle at 64 cores")
    for name, vectors in itertools.product(NAMES, VECTORS):
        one, many = (_cycles_of_launches(name)[vectors, cores] for cores in (1, 64))
        idle = collections.Counter(
            {kind: (time - one[kind] / 64) / many.total() for kind, time in many.items()}
        )
        figures = (f"{efficiency:5.0%}" for efficiency in efficiencies(name, vectors).values())
        print(
            f"{name:12} {vectors:9}", *figures, " ", ", ".join(f"{k} {n:.0%}" for k, n in idle.most_common(4))
        )


if __name__ == "__main__":
    main()
