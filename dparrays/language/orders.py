"""SYCL's names for how memory accesses are ordered, for whom, and where."""

from enum import IntEnum


class MemoryOrder(IntEnum):
    """Which of an item's other accesses an atomic one orders. `RELAXED` orders none."""

    RELAXED = 0
    ACQUIRE = 1
    CONSUME_UNSUPPORTED = 2
    RELEASE = 3
    ACQ_REL = 4
    SEQ_CST = 5


class MemoryScope(IntEnum):
    """The items for which an ordering holds."""

    WORK_ITEM = 0
    SUB_GROUP = 1
    WORK_GROUP = 2
    DEVICE = 3
    SYSTEM = 4


class AddressSpace(IntEnum):
    """Whose memory an array lies in: an item's, the device's or a work-group's."""

    PRIVATE = 0
    GLOBAL = 1
    CONSTANT = 2
    LOCAL = 3
    GENERIC = 4
