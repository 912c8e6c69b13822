"""A change to the Python state that a step read is named, and other changes raise no alarm."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import operator
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from traced_network import LOGGER, VARIABLE, Aliased, Base, Mode, Net, Settings, Slotted, settled

SCALE = 1.0
LOSS = 0.0
SETTINGS = types.SimpleNamespace(scale=1.0)
THIS = sys.modules[__name__]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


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
