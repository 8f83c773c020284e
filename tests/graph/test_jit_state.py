"""What a `jit` function reads from outside, and what it changes there: as the plain function, or refused."""

import abc
import argparse
import collections
import contextlib
import copy
import dataclasses
import decimal
import enum
import functools
import gc
import itertools
import logging
import math
import os
import random
import re
import statistics
import sys
import time
import types
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests.support import DEVICE, FULL, PLANNED_AS_GPU, assert_close, normal, on_device

X = np.arange(1, 5, dtype="float32")
GAIN = 1.0
CONFIG = types.ModuleType("config")


def gain_of_the_module():
    return GAIN


class Plain:
    def __init__(self, value=None):
        self.value = value

    def get(self):
        return self.value

    __call__ = get
    shown = property(get)


class Derived(Plain):
    def get(self):
        return super().get()


class Slotted:
    __slots__ = ("value",)


class Forwarding:
    def __init__(self):
        self.inner = Plain()

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)


class Watchful(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Abstract(abc.ABC, typing.Generic[typing.AnyStr]):
    @abc.abstractmethod
    def get(self): ...


class Concrete(Plain, Abstract[str]):
    pass


class Pair(typing.NamedTuple):
    first: object
    second: object = None

    def get(self):
        return self.first


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Module(torch.nn.Module):
    def forward(self):
        return self.inner.value


def attribute(holder, read):
    return lambda: read(holder), functools.partial(setattr, holder, "value")


def member(holder, key, read):
    return lambda: read(holder), functools.partial(holder.__setitem__, key)


def rebound(make, read):
    """The holder is a new one for each value."""
    holder = None

    def put(value):
        nonlocal holder
        holder = make(value)

    return lambda: read(holder), put


def in_a_class(read):
    class Base:
        @classmethod
        def get(cls):
            return cls.value

    class Child(Base):
        pass

    child = Child()
    return lambda: read(child), functools.partial(setattr, Base, "value")


def in_a_method():
    class Holder:
        pass

    holder = Holder()
    return lambda: holder.get(), lambda value: setattr(Holder, "get", lambda _: value)


def in_a_default(keyword):
    def get(value=None, *, named=None):
        return named if keyword else value

    def put(value):
        get.__defaults__, get.__kwdefaults__ = (value,), {"named": value}

    return get, put


def in_a_global(read):
    return read, functools.partial(globals().__setitem__, "GAIN")


def imported():
    from tests.graph.test_jit_state import GAIN

    return GAIN


@contextlib.contextmanager
def entered():
    yield GAIN


def in_a_context():
    with entered() as value:
        return value


def in_a_local_class():
    class Local:
        value = GAIN

    return Local().value


class Kind(enum.Enum):
    ONLY = "only"

    @property
    def gain(self):
        return GAIN if self is Kind.ONLY is Kind("only") and self.value == "only" else None


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2

    def gain(self):
        return GAIN if self + 1 == Level["HIGH"] and [*Level] == [1, 2] else None


@dataclasses.dataclass
class Defaulted:
    value: object = dataclasses.field(default_factory=gain_of_the_module)


def in_an_enum_member():
    member = enum.Enum("Bare", "ONLY").ONLY
    return lambda: member.gain, functools.partial(setattr, member, "gain")


def in_a_torch_module():
    module = Module()
    module.inner = torch.nn.Identity()
    return lambda: module.forward(), functools.partial(setattr, module.inner, "value")


def matched(holder):
    match holder:
        case Record(value) | {"a": value}:
            return value


# Each gives a function that reads a value from outside, and one that puts a value there.
HOLDERS = {
    "attribute": lambda: attribute(Plain(), lambda h: h.value),
    "method": lambda: attribute(Plain(), lambda h: h.get()),
    "call": lambda: attribute(Plain(), lambda h: h()),
    "property": lambda: attribute(Plain(), lambda h: h.shown),
    "super": lambda: attribute(Derived(), lambda h: type(h) is Derived and isinstance(h, Plain) and h.get()),
    "abstract": lambda: attribute(Concrete(), lambda h: isinstance(h, Abstract) and h.get()),
    "slot": lambda: attribute(Slotted(), lambda h: h.value),
    "getattr": lambda: attribute(Plain(), lambda h: getattr(h, "eulav"[::-1])),
    "vars": lambda: attribute(Plain(), lambda h: vars(h)["value"]),
    "copy": lambda: attribute(Plain(), lambda h: copy.deepcopy(h).value),
    "own lookup": lambda: attribute(Watchful(), lambda h: h.value),
    "forwarded": lambda: (lambda h: (lambda: h.value, functools.partial(setattr, h.inner, "value")))(
        Forwarding()
    ),
    "namespace": lambda: attribute(types.SimpleNamespace(), lambda h: h.value),
    "options": lambda: attribute(argparse.Namespace(), lambda h: h.value),
    "module": lambda: attribute(CONFIG, lambda _: CONFIG.value),
    "function's attribute": lambda: attribute(lambda: None, lambda h: h.value),
    "list": lambda: member([None], 0, lambda h: h[-1]),
    "dict": lambda: member({}, "a", lambda h: next(iter(h.values()))),
    "dict's key": lambda: member(
        {}, "a", lambda h: "b" not in h and isinstance(h, dict) and h.get("b", h["a"])
    ),
    "unpacked": lambda: member({}, "a", lambda h: (lambda a: a)(**h | h)),
    "copied dict": lambda: member(
        {}, "a", lambda h: type(h) is dict and matched(copy.copy(h)) is matched(h) and h["a"]
    ),
    "ordered": lambda: member(collections.OrderedDict(), "a", lambda h: h["a"]),
    "default dict": lambda: member(collections.defaultdict(int), "a", lambda h: h["a"]),
    "deque": lambda: member(collections.deque([None], 1), 0, lambda h: h[0]),
    "dotted": lambda: member(Dotted(), "a", lambda h: h.a),
    "user dict": lambda: member(collections.UserDict(), "a", lambda h: h["a"]),
    "cell": lambda: rebound(lambda v: v, lambda h: h),
    "function": lambda: rebound(lambda v: lambda: v, lambda h: h()),
    "composed": lambda: rebound(
        lambda v: functools.reduce(lambda f, _: lambda: f(), range(500), lambda: v), lambda h: h()
    ),
    "partial": lambda: rebound(lambda v: functools.partial(lambda a: a, a=v), lambda h: h()),
    "bound": lambda: rebound(lambda v: Plain(v).get, lambda h: h()),
    "built-in method": lambda: rebound(lambda v: {0: v}.get, lambda h: h(0)),
    "proxy": lambda: rebound(lambda v: types.MappingProxyType({0: v}), lambda h: h[0]),
    "layers": lambda: rebound(lambda v: Plain([Plain(), {"a": Plain(v)}]), lambda h: h.value[1]["a"]()),
    "named tuple": lambda: rebound(Pair, lambda h: h._replace(second=1).get()),
    "dataclass": lambda: rebound(Record, lambda h: matched(dataclasses.replace(h))),
    "by id": lambda: rebound(lambda v: (k := Plain(), {id(k): v}), lambda h: h[1][id(h[0])]),
    "by key": lambda: rebound(lambda v: (k := Plain(), {k: v}), lambda h: h[1][h[0]]),
    "class": lambda: in_a_class(lambda h: h.value),
    "class method": lambda: in_a_class(lambda h: h.get()),
    "new method": in_a_method,
    "default": lambda: in_a_default(False),
    "keyword default": lambda: in_a_default(True),
    "global": lambda: in_a_global(lambda: gain_of_the_module()),
    "new object": lambda: in_a_global(lambda: Derived(GAIN).get()),
    "import": lambda: in_a_global(imported),
    "context": lambda: in_a_global(in_a_context),
    "decorated": lambda: in_a_global(np.errstate(all="ignore")(gain_of_the_module)),
    "jitted": lambda: in_a_global(dpa.jit(gain_of_the_module)),
    "local class": lambda: in_a_global(in_a_local_class),
    "enum": lambda: in_a_global(lambda kind=Kind.ONLY: kind.gain),
    "integer enum": lambda: in_a_global(lambda: Level.LOW.gain()),
    "enum member": in_an_enum_member,
    "factory": lambda: in_a_global(lambda: dataclasses.fields(Defaulted)[0].default_factory()),
    "torch module": in_a_torch_module,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_call_sees_what_the_plain_function_would(holder, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    (get, put), rng = HOLDERS[holder](), np.random.default_rng([*HOLDERS].index(holder))
    function, x, value = dpa.jit(lambda x: x * (get() * get())), on_device(X), None
    for change in [*rng.permutation(5), *rng.integers(0, 5, 30 if FULL else 4)]:
        host = normal(rng, 4)
        if change == 0 and hasattr(value, "shape") and not isinstance(value, dpa.arrays.Frozen):
            value[...] = host if isinstance(value, np.ndarray) else on_device(host)
        else:
            host = host if change < 3 else float(host[0]) if change == 3 else int(rng.integers(2, 9))
            put(value := on_device(host) if change == 1 else host.copy() if change < 3 else host)
        for _ in range(2):
            assert_close(function(x), X * (host * host))


class Model:
    scale = 1.0

    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.weight, self.mask = (on_device(normal(rng, 4)) for _ in range(2))
        self.rate, self.steps, self.log, self.rng = 0.5, 0, [], rng
        self.options = {"gain": 1}

    @dpa.jit
    def __call__(self, x):
        return x * (self.weight * self.mask) * (self.rate * self.options["gain"])


def test_it_traces_again_only_for_what_it_has_read(traces):
    model, x = Model(), on_device(X)

    def check():
        assert_close(model(x), X * dpa.asnumpy(model.weight) * dpa.asnumpy(model.mask) * model.rate)

    check()
    traces.clear()
    model.steps, model.weight, model.other = 1, model.weight * 2, None
    model.log.append(1)
    model.options["other"] = 1
    check()
    model = Model(seed=1)
    check()
    assert not traces
    for model.rate in 0.25, 0.125, 3.0, -0.0:  # a float that has changed once is read on each call
        check()
    assert len(traces) == 1


def test_settings_that_compare_equal_are_told_apart():
    holder = Plain()
    function = dpa.jit(lambda: str(holder.value))
    for holder.value in (
        1,
        True,
        1.0,
        0.0,
        -0.0,
        np.float32(-0.0),
        "1",
        slice(1),
        slice(True),
        [1],
        (1,),
        0j,
        -0j,
    ):
        assert function() == str(holder.value)


def test_a_slices_array_and_the_decimal_context_are_seen():
    part = slice(np.array(1), None)
    plain = lambda: ([1, 2, 3][part], decimal.Decimal(1) / 3)  # noqa: E731
    function = dpa.jit(plain)
    for start, digits in (1, 5), (2, 5), (2, 9):
        part.start[...] = start
        with decimal.localcontext(decimal.Context(digits)):
            assert function() == plain()


def test_an_enum_that_gains_attributes_is_seen():
    mode = enum.Enum("Mode", "ONLY")
    function = dpa.jit(lambda member=mode.ONLY: (getattr(member, "gain_", 0), getattr(mode, "gain", 0)))
    assert function() == (0, 0)
    mode.gain = 1
    assert function() == (0, 1)
    mode.ONLY.gain_ = 2
    assert function() == (2, 1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: len(Plain.__subclasses__()), "__subclasses__"),
        (lambda: statistics.NormalDist().samples(1), "random numbers without a seed"),
    ],
)
def test_hidden_state_of_pure_libraries_is_refused(function, cause):
    with pytest.raises(TypeError, match=cause):
        dpa.jit(function)()
    seeded = lambda: statistics.NormalDist().samples(1, seed=0)  # noqa: E731
    assert dpa.jit(seeded)() == seeded()


def test_what_is_added_or_removed_is_seen():
    class Child(Plain):
        pass

    holder, table, same = Child(1), {}, [Plain(), Plain()]
    plain = lambda: (getattr(holder, "extra", 0), holder.get(), [*table], same[0] is same[1])  # noqa: E731
    function = dpa.jit(plain)
    for change in (
        lambda: setattr(Child, "extra", 1),
        lambda: setattr(holder, "extra", 2),
        lambda: delattr(holder, "extra"),
        lambda: setattr(Child, "get", lambda _: 5),
        lambda: setattr(holder, "__class__", Derived),
        lambda: table.update(a=1, b=1),
        lambda: table.update(a=table.pop("a")),
        lambda: same.__setitem__(0, same[1]),
        lambda: same.__setitem__(0, Plain()),
    ):
        assert function() == plain()
        change()
        assert function() == plain()


def test_python_may_have_the_data_of_host_arrays_from_outside():
    held = types.SimpleNamespace(shape=np.array([2, 2]), table=np.ones(4, "float32"), rate=0.5)

    def plain(x):
        y = x * np.cumsum(held.table) if held.table.sum() > 0 and held.rate > 0 else x * float(held.table[0])
        return y.reshape(held.shape)[: held.shape[0] - 1]

    function = dpa.jit(plain)
    for name, value in (
        ("table", 2),
        ("shape", [4, 1]),
        ("table", -3),
        ("table", 1),
        ("rate", -1.0),
        ("rate", 1.0),
    ):
        if name == "rate":
            held.rate = value
        else:
            getattr(held, name)[...] = value
        assert_close(function(on_device(X)), plain(X))


def test_writes_reach_the_arrays_that_it_captures():
    model, table = Model(), {"a": on_device(X.copy())}
    before = dpa.asnumpy(model.weight).copy()

    @dpa.jit
    def step(x):
        model.weight += x
        table["a"] += x
        return model

    for turn in 1, 2:
        assert step(on_device(X)) is model
        assert_close(model.weight, before + turn * X)
        assert_close(table["a"], (1 + turn) * X)


def test_caches_enums_and_seeded_generators_work():
    class Mode(enum.Enum):
        ON, OFF = 1, 0

    class Cached:
        mode = Mode.ON

        @functools.cached_property
        def table(self):
            return np.ones(4, "float32")

    @functools.cache
    def window(size):
        return np.ones(size, "float32")

    def plain(x):
        noise = np.random.default_rng(0).random(4, "float32") * random.Random(1).random()
        return x * (window(4) * held.table) * (noise if held.mode is Mode.ON else 1)

    function, held = dpa.jit(plain), Cached()
    for held.mode in Mode.ON, Mode.ON, Mode.OFF:
        assert_close(function(on_device(X)), plain(X))
        window(4)[0] += 1
        held.table[1] += 1


@pytest.mark.parametrize("base", [int, float, str, ValueError])
def test_methods_of_subclasses_of_built_in_types_see_changes(base):
    held = Plain()
    kind = type("Own", (base,), {"get": lambda _: held.value})
    function = dpa.jit(lambda x: x * kind(3).get())
    for held.value in 2.0, 3.0:
        assert_close(function(on_device(X)), X * held.value)
    if base is ValueError:

        def fails():
            raise kind(3)

        with pytest.raises(kind, match="3"):
            dpa.jit(fails)()
    else:
        result = dpa.jit(lambda: kind(3))()
        assert (type(result), result) == (kind, base(3))


def test_a_tensors_data_may_be_written_but_not_replaced():
    grad = torch.tensor(X, device="cuda" if "cuda" in str(DEVICE) else "cpu")
    weight = torch.nn.Parameter(torch.ones_like(grad))

    def step(grad):
        weight.data -= grad
        weight.data -= grad

    def replace(grad):
        weight.data = weight.data - grad

    with pytest.raises(TypeError, match="assigns to an array's `data`"):
        dpa.jit(replace)(grad)
    if PLANNED_AS_GPU and grad.is_cpu:
        with pytest.raises(TypeError, match=r"writes to a host array that .* cannot reach"):
            dpa.jit(step)(grad)
        assert (weight == 1).all()
    else:
        dpa.jit(step)(grad)
        assert weight.tolist() == (1 - 2 * X).tolist()


def test_a_python_activation_reads_what_it_captures():
    held = Plain()
    function = dpa.jit(lambda x: dpa.activate(x, lambda v: max(math.tanh(v), 0.0) * held.value * GAIN))
    for held.value in 2.0, 3.0, 4.0:
        assert_close(function(on_device(X)), np.tanh(X) * held.value)


COUNT, LOG = 0, []


def counts_in_a_global(_model):
    global COUNT
    COUNT += 1


def counts_in_an_attribute(model):
    model.steps += 1


def counts_in_a_class(model):
    type(model).scale *= 2


def deletes(model):
    del model.rate


def logs_a_helpers_result(_model):
    LOG.append(gain_of_the_module())


def counts_in_a_cell():
    count = 0

    def function(_model):
        nonlocal count
        count += 1

    return function


def swallows_the_error(model):
    with contextlib.suppress(Exception):
        model.rng.random()


TICKS, LOGGER, SHARED = itertools.count(), logging.getLogger(__name__), np.random.default_rng(0)
EFFECTS = [
    (counts_in_a_global, "the global `COUNT`"),
    (counts_in_an_attribute, "the attribute `steps`"),
    (counts_in_a_class, "Model's attribute `scale`"),
    (counts_in_a_cell(), "a variable of an enclosing function"),
    (deletes, "the attribute `rate`"),
    (logs_a_helpers_result, "member of a list"),
    (swallows_the_error, "Generator"),
    (lambda model: model.log.append(1), "member of a list"),
    (lambda model: model.options.update(gain=2), "member of a dict"),
    (lambda model: setattr(model, "weight", model.weight * 2), "the attribute `weight`"),
    (lambda model: vars(model).update(new=1), "the attribute `new`"),
    (lambda model: setattr(CONFIG, "new", 1), "the attribute `new`"),
    (lambda model: model.rng.standard_normal(4), "Generator"),
    (lambda model: SHARED.standard_normal(4), "Generator"),
    (lambda model: np.random.randn(4), "randn"),
    (lambda model: np.random.seed(0), "seed"),
    (lambda model: np.random.default_rng(), "default_rng"),
    (lambda model: np.random.default_rng(None), "default_rng"),
    (lambda model: random.random(), "Random"),
    (lambda model: random.gauss(0, 1), "gauss"),
    (lambda model: torch.randn(4), "randn"),
    (lambda model: time.time(), "time.time"),
    (lambda model: next(TICKS), "itertools.count"),
    (lambda model: print(1), "print"),
    (lambda model: sys.stdout.write("a"), "it uses"),
    (lambda model: LOGGER.warning("a"), "Logger"),
    (lambda model: os.environ.get("A"), "Environ"),
    (lambda model: np.load("a.npy"), "numpy.load"),
    (lambda model: setattr(model.weight, "shape", (2, 2)), "an array's `shape`"),
    (lambda model: dpa.set_num_threads(1), "set_num_threads"),
]


@pytest.mark.parametrize(("effect", "cause"), EFFECTS)
def test_an_effect_is_refused_with_its_line_and_does_not_happen(effect, cause):
    model, code = Model(), effect.__code__
    before, line = dict(vars(model)), max(line or 0 for *_, line in code.co_lines())
    for _ in range(2):
        with pytest.raises(TypeError, match=f"(?s){cause}.*; .*{re.escape(__file__)}, line {line}:"):
            dpa.jit(effect)(model)
    assert all(value is before[name] for name, value in vars(model).items())
    assert (len(vars(model)), model.log, LOG, COUNT, Model.scale) == (len(before), [], [], 0, 1.0)


def test_a_method_keeps_neither_its_instance_nor_its_weights():
    class Layer:
        @dpa.jit
        def __call__(self, x):
            return x * (self.weight * self.frozen)

    layer = Layer()
    layer.weight, layer.frozen = X.copy(), dpa.freeze(X)
    assert_close(layer(on_device(X)), X**3)
    references = [weakref.ref(x) for x in (layer, layer.weight, layer.frozen)]
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert not Layer.__call__._compiled


def test_other_threads_see_no_stand_ins_and_the_original_is_not_closed():
    closed = []

    class Closing(Plain):
        def __del__(self):
            closed.append(1)

    held = Closing(on_device(X))
    function = dpa.jit(lambda x, _size: x * (held.value * held.value))
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(function, on_device(X), size) for size in range(8)]
        while not results[-1].done():
            assert type(held.value) is type(on_device(X))
    for result in results:
        assert_close(result.result(), X**3)
    gc.collect()
    assert not closed


@pytest.mark.skipif(bool(DEVICE), reason="for tensors on the CPU")
def test_a_tensor_may_move_or_change_its_form():
    layer, x = torch.nn.Linear(4, 3), torch.tensor(X)[None]
    function = dpa.jit(lambda x: dpa.linear(x, layer.weight.detach()))
    for change in (
        lambda: None,
        layer.share_memory,
        lambda: setattr(layer.weight, "data", torch.randn(4, 3).T),
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(5, 4))),
    ):
        change()
        assert_close(function(x).numpy(), (x @ layer.weight.T).detach().numpy())


def test_an_array_may_be_resized_or_retyped_in_place():
    held = Plain(X.copy())
    function = dpa.jit(lambda: held.value * held.value)
    for change in (
        lambda a: None,
        lambda a: a.resize(4000, refcheck=False),
        lambda a: a.resize((2, 2), refcheck=False),
        lambda a: a.__setstate__(X.astype("float64").__reduce__()[2]),
    ):
        change(held.value)
        assert_close(function(), held.value**2)
