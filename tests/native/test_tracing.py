"""Steps whose Python a replay could get wrong. A change to what a step read is noticed, and an impure step is named."""

import array
import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import re
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from traced import trace_step

SCALE = 1.0
LOSS = 0.0
SETTINGS = types.SimpleNamespace(scale=1.0)
VARIABLE = contextvars.ContextVar("variable", default=1.0)
LOGGER = logging.getLogger("traced")
THIS = sys.modules[__name__]


@dataclasses.dataclass
class Settings:
    scale: float = 1.0
    unread: int = 0

    @property
    def doubled(self):
        return 2 * self.scale

    @functools.cached_property
    def tripled(self):
        return 3 * self.scale

    def times(self, x):
        return x * self.scale

    def count(self, *_):
        self.unread += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0
    unread: int = 0


class Aliased(Settings):
    def __getattribute__(self, name):
        name = "scale" if name == "factor" else name
        return super().__getattribute__(name)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Mode(enum.Enum):
    plain, doubled = 1, 2


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


class Printing(Scaled):
    @staticmethod
    def backward(ctx, gradient):
        print(end="")
        return gradient


class Base(nn.Module):
    scale = 1.0

    def times(self, x):
        return x * self.scale


class Net(Base):
    """It holds one of everything. Each case uses a part of it."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
        self.layers[0].count = 0
        self.register_buffer("mean", torch.zeros(4))
        self.count = 1
        self.size = (8, 4)
        self.which = "scale"
        self.mode = Mode.plain
        self.items = [1]
        self.members = {1}
        self.recent = collections.deque([1], maxlen=3)
        self.table = collections.OrderedDict(deep=[1], other=[2])
        self.settings = Settings()
        self.all_settings = [Settings()]
        self.slotted = Slotted()
        self.aliased = Aliased()
        self.options = AttributeDict(scale=1.0)
        self.local = threading.local()
        self.local.scale = 1.0
        self.hidden_settings = Settings()
        self.reference = weakref.ref(self.hidden_settings)
        self.method = self.hidden_settings.times
        self.partial = functools.partial(Settings.times, self.hidden_settings)
        self.getter = operator.attrgetter("settings.scale")
        self.array = np.ones(2)
        self.doubles = array.array("d", [1])
        self.large_array = np.ones(100_000)
        self.large_list = [0] * 300_000
        self.iterator = itertools.count(1)
        self.generator = random.Random(0)
        self.numpy_generator = np.random.default_rng(0)
        self.torch_generator = torch.Generator()
        self.clock = functools.partial(time.time)
        self.queue = queue.Queue()
        self.lock = threading.Lock()
        self.file = io.StringIO()


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(THIS, "SCALE", 1.0)
    monkeypatch.setattr(THIS, "LOSS", 0.0)
    monkeypatch.setattr(SETTINGS, "scale", 1.0)
    monkeypatch.setattr(Base, "scale", 1.0)
    monkeypatch.setattr(with_default, "__defaults__", (1.0,))
    monkeypatch.setattr(helper, "__code__", helper.__code__)
    monkeypatch.setenv("TRACED_SCALE", "1")
    VARIABLE.set(1.0)
    LOGGER.setLevel(logging.WARNING)
    cached_table.cache_clear()
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    for owner, name in ((THIS, "NEW"), (THIS, "abs"), (Net, "scale"), (Net, "times"), (Settings, "__len__")):
        with contextlib.suppress(AttributeError):
            delattr(owner, name)


def helper():
    return 1.0


def with_default(by=1.0):
    return by


@functools.lru_cache(maxsize=8)
def cached_table(size):
    return [SCALE] * size


@torch.compiler.disable
def not_compiled():
    return SCALE


def importing(m):
    from traced import OPTIONS

    return OPTIONS.scale


def trying_a_global(m):
    try:
        return NEW
    except NameError:
        return 1


def matching(m):
    match m.settings:
        case Settings(scale=scale):
            return scale


def looping(m):
    total = 0
    for settings in m.all_settings:
        total += settings.scale
    return total


def with_locals(m):
    settings = m.settings
    seen = locals()
    later = settings.scale
    assert sorted(seen) == ["m", "settings"]
    return later


def switching(m):
    before, m.settings = m.settings, m.hidden_settings
    scale = m.settings.scale
    m.settings = before
    return scale


def setting_what_is_set(m):
    m.count = 1
    return 1


def in_a_cell():
    scale = 1.0

    def change(_):
        nonlocal scale
        scale = 3.0

    return (lambda m: scale), change, "scale"


def assign(path, value=3.0):
    *owners, name = path.split(".")
    return lambda m: setattr(functools.reduce(getattr, owners, m), name, value)


def assign_to(owner, name, value=3.0):
    return lambda _: setattr(owner, name, value)


def nothing(m):
    return 1


# Each has a factor of the loss, a change to the state, and the name that the guards give for it.
FOLLOWED = {
    "a global": (lambda m: SCALE, assign_to(THIS, "SCALE"), "SCALE"),
    "a new global": (trying_a_global, assign_to(THIS, "NEW"), "NEW"),
    "a shadowed built-in": (lambda m: abs(-1), assign_to(THIS, "abs", float), "abs"),
    "a global object": (lambda m: SETTINGS.scale, assign_to(SETTINGS, "scale"), "SETTINGS.scale"),
    "a global in eval": (lambda m: eval("SCA" + "LE"), assign_to(THIS, "SCALE"), "SCALE"),
    "a global of sys.modules": (lambda m: sys.modules[__name__].SCALE, assign_to(THIS, "SCALE"), "SCALE"),
    "a global in a backward pass": (lambda m: Scaled.apply(m.a.bias), assign_to(THIS, "SCALE"), "SCALE"),
    "a global behind torch's decorator": (lambda m: not_compiled(), assign_to(THIS, "SCALE"), "SCALE"),
    "an import": (importing, lambda _: setattr(sys.modules["traced"].OPTIONS, "scale", random.random()), "scale"),
    "a cell": in_a_cell(),
    "a default": (lambda m: with_default(), assign_to(with_default, "__defaults__", (3.0,)), "__defaults__"),
    "new code": (lambda m: helper(), assign_to(helper, "__code__", (lambda: 3.0).__code__), "the code of helper"),
    "an attribute": (lambda m: m.count, assign("count"), "count"),
    "an equal number of another type": (lambda m: m.count, assign("count", 1.0), "count"),
    "a deleted attribute": (lambda m: m.count, lambda m: delattr(m, "count"), "count"),
    "an attribute that is set to its value": (setting_what_is_set, assign("count"), "count"),
    "an attribute of an item": (lambda m: m.all_settings[0].scale, lambda m: assign("scale")(m.all_settings[0]), "[0]"),
    "an attribute in a loop": (looping, lambda m: assign("scale")(m.all_settings[0]), "all_settings[0].scale"),
    "an attribute in a comprehension": (
        lambda m: sum([each.scale for each in m.all_settings]),
        lambda m: assign("scale")(m.all_settings[0]),
        "all_settings[0].scale",
    ),
    "an attribute of either": (lambda m: (m.settings if m.count else m).scale, assign("settings.scale"), "scale"),
    "an attribute of a stand-in": (switching, assign("hidden_settings.scale"), "hidden_settings.scale"),
    "an attribute beside locals()": (with_locals, assign("settings.scale"), "settings.scale"),
    "an attribute in a pattern": (matching, assign("settings.scale"), "settings.scale"),
    "an attribute of a tensor": (lambda m: getattr(m.a.weight, "gain", 1), assign("a.weight.gain"), "a.weight.gain"),
    "getattr": (lambda m: getattr(m.settings, f"sca{'le' * m.count}"), assign("settings.scale"), "settings.scale"),
    "getattr of an absent name": (lambda m: getattr(m, m.which * 2, 1), assign("scalescale"), "scalescale"),
    "hasattr of an absent layer": (lambda m: 1 + hasattr(m, "b"), assign("b", nn.Tanh()), "b"),
    "getattr in reduce": (
        lambda m: functools.reduce(getattr, ["settings", m.which], m),
        assign("settings.scale"),
        "settings.scale",
    ),
    "vars": (lambda m: sum(vars(m.settings).values()), assign("settings.unread"), "settings.unread"),
    "a whole __dict__": (lambda m: len(m.settings.__dict__), assign("settings.new"), "settings.new"),
    "a key of __dict__": (lambda m: m.settings.__dict__["scale"], assign("settings.scale"), "settings.scale"),
    "keys of __dict__": (
        lambda m: sum(m.settings.__dict__[key] for key in [m.which]),
        assign("settings.scale"),
        "settings.scale",
    ),
    "a new __dict__": (lambda m: m.settings.scale, assign("settings.__dict__", {"scale": 3.0}), "settings"),
    "attrgetter": (lambda m: operator.attrgetter("settings.scale")(m), assign("settings.scale"), "settings.scale"),
    "a kept attrgetter": (lambda m: m.getter(m), assign("settings.scale"), "settings.scale"),
    "an alias": (lambda m: m.aliased.factor, assign("aliased.scale"), "aliased.scale"),
    "a copy": (lambda m: copy.copy(m.settings).scale, assign("settings.scale"), "settings.scale"),
    "a deep copy": (
        lambda m: copy.deepcopy(m.all_settings)[0] == Settings(),
        lambda m: m.all_settings[0].count(),
        "[0]",
    ),
    "a copy of slots": (lambda m: copy.copy(m.slotted) == Slotted(), assign("slotted.scale"), "slotted.scale"),
    "asdict": (lambda m: dataclasses.asdict(m.settings)["scale"], assign("settings.scale"), "settings.scale"),
    "a property": (lambda m: m.settings.doubled, assign("settings.scale"), "settings.scale"),
    "a cached property": (lambda m: m.settings.tripled, assign("settings.tripled", 1.0), "settings.tripled"),
    "a slot": (lambda m: m.slotted.scale, assign("slotted.scale"), "slotted.scale"),
    "a dict with attributes": (lambda m: m.options.scale, lambda m: m.options.update(scale=3), "options"),
    "a base class": (lambda m: m.times(1), assign_to(Base, "scale"), "Base.scale"),
    "a class that hides its base's value": (lambda m: m.times(1), assign_to(Net, "scale"), "Net.scale"),
    "an instance that hides its class's value": (lambda m: m.times(1), assign("scale"), "scale"),
    "an overridden method": (lambda m: m.times(1), assign_to(Net, "times", max), "Net.times"),
    "a new special method": (lambda m: 1 if m.settings else 2, assign_to(Settings, "__len__", int), "__len__"),
    "another class": (lambda m: m.settings.scale, assign("settings.__class__", Aliased), "settings"),
    "an enum": (lambda m: m.mode.value, assign("mode", Mode.doubled), "mode"),
    "a list": (lambda m: sum(m.items), lambda m: m.items.append(2), "items"),
    "a set": (lambda m: sum(m.members), lambda m: m.members.add(2), "members"),
    "a deque": (lambda m: sum(m.recent), lambda m: m.recent.append(2), "recent"),
    "a nested list": (lambda m: m.table["deep"][0], lambda m: m.table["deep"].insert(0, 3), "table['deep']"),
    "a dict's order": (lambda m: next(iter(m.table.values()))[0], lambda m: m.table.move_to_end("deep"), "table"),
    "a bound method": (lambda m: m.method(1), assign("hidden_settings.scale"), "method.scale"),
    "a partial": (lambda m: m.partial(1), assign("hidden_settings.scale"), "scale"),
    "a weak reference": (lambda m: m.reference().scale, assign("hidden_settings.scale"), "reference.scale"),
    "a context variable": (lambda m: VARIABLE.get(), lambda _: VARIABLE.set(3.0), "VARIABLE"),
    "a thread's local": (lambda m: m.local.scale, assign("local.scale"), "local.scale"),
    "a cleared cache": (lambda m: cached_table(2)[0], lambda _: cached_table.cache_clear(), "cached_table"),
    "a cached list": (lambda m: cached_table(2)[0], lambda _: cached_table(2).insert(0, 3), "cached_table"),
    "the environment": (lambda m: int(os.getenv("TRACED_SCALE")), lambda _: os.environ.update(TRACED_SCALE="3"), "env"),
    "a logger's level": (lambda m: LOGGER.info("") or 1, lambda _: LOGGER.setLevel(logging.INFO), "LOGGER"),
    "a small array": (lambda m: m.array[0], lambda m: m.array.fill(3), "array"),
    "an array of the standard library": (lambda m: m.doubles[0], lambda m: m.doubles.insert(0, 3), "doubles"),
    "the mode": (lambda m: m.layers(m.mean), lambda m: m.eval(), "layers.1.training"),
    "another layer": (lambda m: m.layers(m.mean), lambda m: m.layers.append(nn.Tanh()), "layers.2"),
    "another buffer": (lambda m: m.mean, assign("mean", torch.ones(4)), "mean"),
    "a layer's hook": (nothing, lambda m: m.a.register_forward_hook(print), "a._forward_hooks"),
    "a gradient's hook": (nothing, lambda m: m.a.bias.register_hook(print), "a.bias._backward_hooks"),
    "a hook after accumulation": (nothing, lambda m: m.a.bias.register_post_accumulate_grad_hook(print), "a.bias"),
    "a parametrization": (nothing, lambda m: parametrizations.weight_norm(m.a), "a"),
    "a frozen weight": (nothing, lambda m: m.a.weight.requires_grad_(False), "a.weight"),
    "a weight's new memory": (nothing, assign("a.weight.data", torch.ones(4, 4)), "a.weight"),
    "a transposed weight": (nothing, lambda m: assign("a.weight.data", m.a.weight.data.t())(m), "a.weight"),
    "the default dtype": (nothing, lambda _: torch.set_default_dtype(torch.float64), "default_dtype"),
    "a setting of torch's": (
        lambda m: len(torch.get_float32_matmul_precision()),
        lambda _: torch.set_float32_matmul_precision("high"),
        "float32_matmul_precision",
    ),
}


def settled(factor, network):
    """The second trace of a step, since the first may fill caches."""

    def loss(network, batch):
        return (network.a(batch[0]) * factor(network)).sum()

    return [trace_step(network, loss, [torch.ones(2, 4)]) for _ in range(2)][1]


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_to_what_was_read_is_named(name):
    factor, change, expected = FOLLOWED[name]
    trace = settled(factor, network := Net())
    assert (trace.impurity, trace.guards.changed()) == (None, None)
    change(network)
    assert expected in (trace.guards.changed() or "nothing")


def in_a_branch_not_taken():
    count, iterator = 0, itertools.count()

    def factor(m):
        if not m.count:
            return next(iterator) + count + m.settings.scale + next(m.iterator) + SCALE
        return 1

    def change(m):
        nonlocal count
        global SCALE
        count = SCALE = m.settings.scale = 3.0

    return factor, change


HARMLESS = {
    "another attribute": (lambda m: m.settings.scale, assign("settings.unread")),
    "another slot": (lambda m: m.slotted.scale, assign("slotted.unread")),
    "a new attribute": (lambda m: m.settings.scale, assign("settings.new")),
    "the same name on another object": (lambda m: m.settings.scale + len(m.all_settings), assign("slotted.scale")),
    "another attribute beside getattr": (lambda m: getattr(m.settings, m.which), assign("settings.unread")),
    "another global": (lambda m: SCALE, assign_to(THIS, "LOSS")),
    "a new global": (lambda m: SCALE, assign_to(THIS, "NEW")),
    "an equal number": (lambda m: SCALE, lambda _: setattr(THIS, "SCALE", float("1"))),
    "an equal tuple": (lambda m: m.size[0], lambda m: setattr(m, "size", (*m.size,)[:1] + m.size[1:])),
    "an attribute that is put back": (lambda m: m.count, lambda m: (delattr(m, "count"), setattr(m, "count", 1))),
    "a mode that is put back": (lambda m: m.layers(m.mean), lambda m: m.eval().train()),
    "a hook that is removed": (nothing, lambda m: m.a.register_forward_hook(print).remove()),
    "a step of an optimizer": (nothing, lambda m: (torch.optim.SGD(m.parameters()).step(), m.zero_grad())),
    "random numbers": (lambda m: torch.rand(1), lambda _: (random.random(), np.random.rand(), torch.rand(1))),
    "a branch that is not taken": in_a_branch_not_taken(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_other_changes_raise_no_alarm(name):
    factor, change = HARMLESS[name]
    trace = settled(factor, network := Net())
    change(network)
    assert (trace.impurity, trace.guards.changed()) == (None, None)


def counting(m):
    m.layers[0].count += 1


def counting_by_name(m):
    setattr(m.settings, m.which, getattr(m.settings, m.which) + 1)


def counting_in_a_slot(m):
    m.slotted.scale += 1


def counting_in_a_global(m):
    global SCALE
    SCALE += 1


def counting_in_a_class(m):
    Base.scale += 1


def counting_in_a_default(m, counts=[0]):  # noqa: B006
    counts[0] += 1


def counting_in_a_function(m):
    helper.calls = getattr(helper, "calls", 0) + 1


def counting_in_a_cell():
    count = 0

    def effect(m):
        nonlocal count
        count += 1

    return effect


def keeping(m):
    m.hidden = m.a.bias * 2


def averaging(m):
    m.mean = 0.9 * m.mean + 0.1


def swapping_memory(m):
    m.a.weight.data = m.a.weight.data.clamp(-1, 1)


def starting_a_thread(m):
    (thread := threading.Thread(target=int)).start()
    thread.join()


def swallowing(m):
    with contextlib.suppress(OSError):
        open("absent")  # noqa: SIM115


# Each has something that the loss does, and the beginning of the reason.
IMPURE = {
    "a counter": (counting, "it changes layers.0.count"),
    "a counter by name": (counting_by_name, "it changes settings.scale"),
    "a counter in a slot": (counting_in_a_slot, "it changes slotted.scale"),
    "a counter in a global": (counting_in_a_global, "it changes SCALE"),
    "a counter in a class": (counting_in_a_class, "it changes Base.scale"),
    "a counter in a cell": (counting_in_a_cell(), "it changes count"),
    "a counter in a default": (counting_in_a_default, "it changes counting_in_a_default.__defaults__[0]"),
    "a counter in a function": (counting_in_a_function, "it changes helper.calls"),
    "a kept tensor": (keeping, "it changes hidden"),
    "a replaced buffer": (averaging, "it changes mean"),
    "a weight's new memory": (swapping_memory, "it changes a.weight"),
    "a growing list": (lambda m: m.items.append(1), "it changes items"),
    "a full deque": (lambda m: m.recent.append(m.recent[-1] + 1), "it changes recent"),
    "a nested list": (lambda m: m.table["deep"].append(1), "it changes table['deep']"),
    "a hook that stays": (lambda m: m.a.bias.register_hook(torch.neg), "it changes a.bias._backward_hooks"),
    "a small array": (lambda m: np.add(m.array, 1, out=m.array), "it changes array"),
    "a context variable": (lambda m: VARIABLE.set(VARIABLE.get() + 1), "it changes VARIABLE"),
    "a queue": (lambda m: m.queue.put(1), "it changes queue"),
    "an iterator": (lambda m: next(m.iterator), "it uses iterator, whose state (count) cannot be compared"),
    "a large array": (lambda m: m.large_array[0], "it uses large_array, whose state (ndarray) cannot be compared"),
    "a large list": (lambda m: m.large_list[0], "it reads large_list, which passes the limit of 25,000 objects"),
    "a hidden name": (lambda m: m.__getattribute__(m.which), "it reads an attribute whose name cannot be followed"),
    "a hidden __dict__": (lambda m: len(m.layers[0].__dict__), "it goes through the __dict__ of an object"),
    "Python's generator": (lambda m: random.random(), "it calls random.random"),
    "Python's generator, in Python": (lambda m: random.choice([1, 2]), "it calls random.getrandbits"),
    "an own generator": (lambda m: m.generator.random(), "it calls random.random"),
    "numpy's generator": (lambda m: np.random.rand(), "it calls np.random.rand"),
    "numpy's seed": (lambda m: np.random.seed(0), "it calls np.random.seed"),
    "an own generator of numpy's": (lambda m: m.numpy_generator.normal(), "it changes numpy_generator"),
    "a new generator of numpy's": (lambda m: np.random.RandomState().bytes(1), "it calls "),
    "torch's seed": (lambda m: torch.manual_seed(0), "it "),
    "the seed of a generator of torch's": (lambda m: m.torch_generator.manual_seed(0), "it calls torch.Generator.manu"),
    "the state of torch's generator": (lambda m: torch.get_rng_state(), "it calls torch.Generator.get_state"),
    "the clock": (lambda m: time.perf_counter(), "it calls time.perf_counter"),
    "the clock in a partial": (lambda m: m.clock(), "it calls time.time"),
    "the date": (lambda m: datetime.datetime.now(), "it calls datetime.now"),
    "printing": (lambda m: print(end=""), "it calls print"),
    "printing with a star": (lambda m: print(*[], **{"end": ""}), "it calls print"),
    "printing in map": (lambda m: list(map(print, [""])), "it calls print"),
    "printing in a backward pass": (lambda m: Printing.apply(m.a.bias).sum().backward(), "it calls print"),
    "logging": (lambda m: LOGGER.warning(""), "it calls time.time"),
    "an open file": (lambda m: m.file.write(""), "it uses file"),
    "a file that is missing": (swallowing, "it calls open"),
    "a look for a file": (lambda m: os.path.exists("stop"), "it calls os.stat"),
    "saving a tensor": (lambda m: torch.save(m.mean, "mean.pt"), "it "),
    "saving an array": (lambda m: np.save("array.npy", m.array), "it calls open"),
    "a thread": (starting_a_thread, "it "),
    "the environment": (lambda m: os.environ.update(TRACED_SCALE="1"), "it calls os.putenv"),
}


@pytest.mark.parametrize("name", IMPURE)
def test_an_impure_step_is_named_with_its_line(name):
    effect, expected = IMPURE[name]
    impurity = settled(lambda m: (effect(m), 1)[1], Net()).impurity or "pure"
    assert impurity.startswith(expected)
    line = int(re.search(r" \(test_tracing.py, line (\d+)\)$", impurity)[1])
    assert name == "printing in a backward pass" or line in [number for *_, number in effect.__code__.co_lines()]


def putting_back(m):
    m.eval()
    m.count += 1
    m.temporary = [m.layers(m.mean)]
    m.temporary.append(1)
    m.count -= 1
    del m.temporary
    m.train()


def with_own_objects(m):
    settings, calls = Settings(), []
    settings.count()
    (lambda: calls.append(next(itertools.count())))()


def with_contexts(m):
    with torch.no_grad(), torch.autocast("cpu"), m.lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.warn("ignored", stacklevel=1)
        m.a(m.mean)
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH), torch.profiler.record_function("part"):
        m.a(m.mean)


def with_a_passing_hook(m):
    outputs = []
    with m.a.register_forward_hook(lambda *arguments: outputs.append(arguments[2])):
        m.a(m.mean).register_hook(torch.neg)


def with_cached_parametrizations(m):
    if not parametrize.is_parametrized(m.layers[0]):
        parametrizations.spectral_norm(m.layers[0])
    with parametrize.cached():
        m.layers(m.mean)


def with_an_optional_import(m):
    with contextlib.suppress(ImportError):
        import absent_package  # noqa: F401


def storing_the_same(m):
    m.size = (8, len(m.mean))
    m.device = m.mean.device


def with_functional_gradients(m):
    def output(parameters, x):
        return torch.func.functional_call(m.a, parameters, x).sum()

    torch.func.vmap(torch.func.grad(output), (None, 0))(dict(m.a.named_parameters()), torch.ones(2, 4))


PURE = {
    "values that are put back": putting_back,
    "objects of its own": with_own_objects,
    "contexts": with_contexts,
    "a hook that is removed": with_a_passing_hook,
    "cached parametrizations": with_cached_parametrizations,
    "an optional import": with_an_optional_import,
    "equal values": storing_the_same,
    "functional gradients": with_functional_gradients,
    "printing that is switched off": lambda m: m.count or print("no count"),
    "logging that is switched off": lambda m: LOGGER.debug("count %d", m.count),
    "arithmetic": lambda m: math.sqrt(np.prod(m.size)) + np.linspace(0, 1, 3).mean() + np.sqrt(m.array).sum(),
    "text": lambda m: re.sub("a", "b", f"{m.settings} {m.count:.2f}".upper()),
    "values of tensors": lambda m: (m.mean.sum().item(), m.mean.tolist(), m.mean.numpy(), m.mean.data_ptr()),
    "a write in place": lambda m: m.mean.add_(1),
    "torch's random numbers": lambda m: (torch.rand(2, generator=m.torch_generator), F.dropout(m.mean)),
    "new layers": lambda m: nn.MSELoss()(m.layers[:1](m.mean), m.mean),
    "all parameters": lambda m: sum(parameter.square().sum() for parameter in m.parameters()),
    "distributions": lambda m: torch.distributions.kl_divergence(*[torch.distributions.Normal(m.a.bias, 1)] * 2),
    "a look for other processes": lambda m: torch.distributed.is_available() and torch.distributed.is_initialized(),
    "a look for a GPU": lambda m: torch.cuda.is_available(),
}


@pytest.mark.parametrize("name", PURE)
def test_what_only_looks_impure_is_pure(name):
    effect = PURE[name]
    trace = settled(lambda m: (effect(m), 1)[1], Net())
    assert (trace.impurity, trace.guards.changed()) == (None, None)
