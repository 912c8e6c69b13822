"""A network that holds every kind of Python state, for the tests of the tracer."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import io
import itertools
import logging
import operator
import queue
import random
import threading
import time
import weakref

import numpy as np
import torch
from torch import nn
from traced import trace_step

VARIABLE = contextvars.ContextVar("variable", default=1.0)
LOGGER = logging.getLogger("traced")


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


def settled(factor, network):
    """The second trace of a step, since the first may fill caches."""

    def loss(network, batch):
        return (network.a(batch[0]) * factor(network)).sum()

    return [trace_step(network, loss, [torch.ones(2, 4)]) for _ in range(2)][1]
