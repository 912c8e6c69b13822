"""A step with a side effect or an impure call is named with its line, and one that only looks so is pure."""

import contextlib
import copy
import datetime
import itertools
import logging
import math
import os
import random
import re
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize
from traced_network import LOGGER, VARIABLE, Base, Net, Settings, settled

SCALE = 1.0


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(Base, "scale", 1.0)
    monkeypatch.setenv("TRACED_SCALE", "1")
    LOGGER.setLevel(logging.WARNING)


class Printing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        print(end="")
        return gradient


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
    counting.calls = getattr(counting, "calls", 0) + 1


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
    "a counter in a function": (counting_in_a_function, "it changes counting.calls"),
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
    "numpy's generator": (lambda m: np.random.rand(), ("it calls np.random.rand", "it calls numpy.random.rand")),
    "numpy's seed": (lambda m: np.random.seed(0), ("it calls np.random.seed", "it calls numpy.random.seed")),
    "an own generator of numpy's": (
        lambda m: m.numpy_generator.normal(),
        ("it changes numpy_generator", "it calls numpy.random.normal"),
    ),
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
    line = int(re.search(r" \(test_tracing_effects.py, line (\d+)\)$", impurity)[1])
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
    "a copy of a layer": lambda m: copy.deepcopy(m.layers[1]).eval()(m.mean),
    "all parameters": lambda m: sum(parameter.square().sum() for parameter in m.parameters()),
    "distributions": lambda m: torch.distributions.kl_divergence(*[torch.distributions.Normal(m.a.bias, 1)] * 2),
    "a look for other processes": lambda m: torch.distributed.is_available() and torch.distributed.is_initialized(),
    "a look for a GPU": lambda m: torch.cuda.is_available(),
}


@pytest.mark.parametrize("name", PURE)
def test_what_only_looks_impure_is_pure(name, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Importing Lightning sets it.
    effect = PURE[name]
    trace = settled(lambda m: (effect(m), 1)[1], Net())
    assert (trace.impurity, trace.guards.changed()) == (None, None)
