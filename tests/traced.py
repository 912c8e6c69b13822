"""Traces a step under the two modes that a recorder uses."""

import types

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.native.tracing.trace import PythonTrace, ignore_module

ignore_module(__name__)

OPTIONS = types.SimpleNamespace(scale=1.0)  # A test imports this inside a function.


class _Operations(TorchDispatchMode):
    def __init__(self, trace):
        super().__init__()
        self.trace = trace
        self.seen = []

    def __torch_dispatch__(self, operation, classes, arguments=(), keywords=None):
        with self.trace.paused():
            self.seen.append(str(operation))
            return operation(*arguments, **(keywords or {}))


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, classes, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


def trace_step(network, loss, batch):
    trace = PythonTrace({"the network": network, "the loss": loss}, batch)
    with _Functions(), _Operations(trace), trace:
        loss(network, batch).backward()
    return trace
