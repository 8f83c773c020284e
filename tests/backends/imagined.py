"""Devices that exist only as descriptions. Calls on them are planned, and their launches noted."""

from dataclasses import replace

from dparrays.backends.place import Place
from dparrays.planning.plan import DeviceInfo

H100 = DeviceInfo(
    "H100", "gpu", 132, 16, 0, True, 1024, 227 << 10, 32, tensor_cores=True, cooperative_groups=True
)
HOPPER = replace(H100, hopper=True)
ARC = DeviceInfo("Arc A770", "gpu", 512, 16, 0, False, 1024, 64 << 10, 16)


class ImaginedPlace(Place):
    reads_host_memory = False
    capacity = largest_array = 16 << 30

    def __init__(self, info):
        self.info, self.label, self.device, self.launches = info, info.name, info.name, []

    def bind(self, launches, held=None, others=()):
        self.launches += [launch for launch, _ in launches]
        return lambda addresses: None

    def _nothing(self, *_):
        return None, 0

    def download(self, memory, host):
        host[...] = 0

    empty = asarray = asnumpy = allocate = upload = clear = synchronize = await_operands = _nothing


def run_on(place, monkeypatch):
    """Calls on NumPy arrays go to `place`, and return whatever their new memory held."""
    monkeypatch.setattr("dparrays.backends.default_place", lambda: place)
    monkeypatch.setattr("dparrays.runtime.operation._programs", {})
    return place
