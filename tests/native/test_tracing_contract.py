"""A trace leaves the user's code and tools as they were, and finds ordinary networks pure."""

import cProfile
import gc
import importlib
import os
import subprocess
import sys
import threading
import traceback
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from traced import trace_step

from trainer.native import core
from trainer.native.tracing.trace import PythonTrace


def total(network, batch):
    return network(batch[0]).sum()


def run(function, *arguments):
    with PythonTrace({"the loss": function}, arguments) as trace:
        function(*arguments)
    return trace


ARGUMENTS = {
    "a dict that is read": (lambda batch: batch["x"] * batch["graph"].size, False),
    "a dict that is copied": (lambda batch: dict(batch).pop("x"), False),
    "a key that is popped": (lambda batch: batch.pop("x"), True),
    "a nested list": (lambda batch: batch["names"].append("b"), True),
    "an attribute": (lambda batch: setattr(batch["graph"], "size", 2), True),
    "a list in an attribute": (lambda batch: batch["graph"].edges.clear(), True),
    "a tensor's flag": (lambda batch: batch["x"].requires_grad_(), True),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_change_to_the_arguments_is_reported_apart(name):
    function, expected = ARGUMENTS[name]
    batch = {"x": torch.ones(2), "names": ["a"], "graph": types.SimpleNamespace(size=1, edges=[1])}
    trace = run(function, batch)
    assert (trace.changed_arguments, trace.impurity) == (expected, None)
    batch["graph"].size = 5
    batch.clear()
    assert trace.guards.changed() is None


def test_keeping_the_batch_is_impure_although_the_batch_is_the_same_again():
    def keep(x):
        state.last = x

    state, x = types.SimpleNamespace(), torch.ones(2)
    assert all(run(keep, x).impurity.startswith("it changes state.last") for _ in range(2))


def test_no_temporary_and_no_argument_is_kept_alive():
    network = nn.Linear(2, 2)

    def loss(x):
        network.hidden = hidden = x * 2
        reference = weakref.ref(network.hidden)
        assert hidden.shape == network.hidden.shape
        del hidden, network.hidden
        assert reference() is None

    argument = weakref.ref(x := torch.ones(2))
    trace = run(loss, x)
    del x
    assert (trace.impurity, argument()) == (None, None)


def test_guards_that_their_state_refers_to_are_collected():
    network = nn.Linear(2, 2)
    network.guards = trace_step(network, total, [torch.ones(2)]).guards
    reference = weakref.ref(network)
    del network
    gc.collect()
    assert reference() is None


def test_the_trace_runs_none_of_the_users_code():
    calls = []

    def noted(name, result=None):
        return lambda *_: calls.append(name) or result

    class Meta(type):
        __eq__ = noted("the class's ==", False)
        __hash__ = type.__hash__

    class Watchful(list, metaclass=Meta):
        __getattr__, __eq__, __bool__ = noted("__getattr__"), noted("==", False), noted("bool", True)
        __len__, __iter__, __repr__ = noted("len", 0), noted("iter"), noted("repr", "")
        __class__, value = property(noted("__class__")), property(noted("value"))

    class Subclass(torch.Tensor):
        __torch_function__ = classmethod(noted("__torch_function__"))

    state = types.SimpleNamespace(parts=[Watchful(), torch.ones(1).as_subclass(Subclass)], watchful=Watchful(), on=0)
    trace = run(lambda: state.on and (state.parts[0].value, state.watchful.value.real, state.watchful.other.real))
    state.parts[0] = Watchful()
    assert (trace.impurity, trace.guards.changed(), calls) == (None, "state.parts", [])


def test_an_exception_passes_unchanged_and_everything_is_put_back():
    error = ValueError("the user's")

    def fail():
        if hasattr(error, "args"):
            raise error

    names = set(globals())
    with pytest.raises(ValueError) as caught:
        run(fail)
    assert caught.value is error
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)][-2:] == ["run", "fail"]
    assert set(globals()) == names and gc.isenabled()


def test_a_debugger_and_a_profiler_go_on_afterwards():
    def debugger(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with cProfile.Profile() as profile:
            assert run(lambda: print(end="")).impurity.startswith("it calls print")
            os.getcwd()
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert any("getcwd" in str(entry.code) for entry in profile.getstats())


def test_a_step_that_switches_tracing_off_is_impure():
    assert run(lambda: sys.settrace(None)).impurity.startswith("it calls sys.settrace")


def test_nothing_is_traced_during_a_pause():
    def count():
        counts.append(len(counts))
        print(end="")

    counts = []
    with PythonTrace({"the loss": count}) as trace, trace.paused():
        with trace.paused():
            count()
        count()
    assert (trace.impurity, counts) == (None, [0, 1])
    with PythonTrace({"the loss": count}) as trace:
        with trace.paused():
            pass
        count()
    assert trace.impurity.startswith("it calls print")


def test_threads_trace_apart():
    barrier = threading.Barrier(2, timeout=30)
    states = [types.SimpleNamespace(scale=1) for _ in range(2)]
    traces = {}

    def work(number, name="scale"):
        def read(state=states[number]):
            return getattr(state, name)

        with PythonTrace({"the loss": read}) as traces[number]:
            for _ in range(2):
                read()
                with traces[number].paused():
                    barrier.wait()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [(trace.impurity, trace.guards.changed()) for trace in traces.values()] == [(None, None)] * 2
    states[0].scale = 2
    assert traces[0].guards.changed().endswith("scale") and traces[1].guards.changed() is None


class Counter:
    count = 0

    def add(self, *_):
        self.count += 1


@pytest.mark.parametrize("hook", [Counter().add, lambda *_: None])
def test_a_function_that_only_torchs_cpp_knows_is_impure(hook):
    network = nn.Linear(2, 2)
    node = torch.autograd.graph.get_gradient_edge(network.bias).node
    node.register_hook(hook)
    assert "which was registered where" in trace_step(network, total, [torch.ones(2)]).impurity


def test_a_layer_that_is_not_among_the_roots_is_followed_too():
    criterion, x = nn.MSELoss(), torch.ones(2)
    with PythonTrace({}) as trace:
        criterion(x, x)
    assert (trace.impurity, trace.guards.changed()) == (None, None)
    criterion.reduction = "sum"
    assert trace.guards.changed() == "MSELoss.reduction"


def test_a_first_import_is_impure_and_the_next_is_followed(tmp_path, monkeypatch):
    def loss():
        from traced_later import scale

        return scale()

    (tmp_path / "traced_later.py").write_text("SCALE = 1\ndef scale():\n    return SCALE\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(loss).impurity.startswith("it imports traced_later (test_tracing_contract.py")
    trace = run(loss)
    assert (trace.impurity, trace.guards.changed()) == (None, None)
    importlib.import_module("traced_later").SCALE = 2
    assert trace.guards.changed() == "traced_later.SCALE"
    del sys.modules["traced_later"]


def test_what_a_loss_holds_but_does_not_read_is_not_explored():
    class Experiment:
        def __init__(self):
            self.data = [[number] for number in range(50_000)]
            self.rows = iter(self.data)
            self.scale = 2

        def loss(self, network, batch):
            return network(batch[0]).sum() * self.scale

    trace = trace_step(nn.Linear(2, 2), Experiment().loss, [torch.ones(2)])
    assert trace.impurity is None and len(trace.guards) < 500


class First(nn.Module):
    def forward(self, outputs):
        return outputs[0]


NETWORKS = {
    "convolutions": lambda: nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2), nn.ReLU(True), nn.Dropout()),
    "an LSTM": lambda: nn.Sequential(nn.LSTM(4, 4, 2), First()),
    "a transformer": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "an orthogonal layer": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_torchs_layers_are_pure_at_once_and_their_mode_is_followed(name):
    network = nn.Sequential(NETWORKS[name](), nn.Dropout())
    trace = trace_step(network, total, [torch.ones(2, 3, 4)])
    assert (trace.impurity, trace.changed_arguments, trace.guards.changed()) == (None, False, None)
    network.eval()
    assert trace.guards.changed().endswith("training")


def test_a_hugging_face_model_is_pure_and_its_configuration_is_followed():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    ids = torch.tensor([[3, 4, 5]])
    for _ in range(2):
        trace = trace_step(network, lambda network, batch: network(**batch).loss, {"input_ids": ids, "labels": ids})
    assert (trace.impurity, trace.changed_arguments, trace.guards.changed()) == (None, False, None)
    network.config.use_cache = False
    assert trace.guards.changed().endswith("config.use_cache")


NOTEBOOK = """
import os, pathlib
from IPython.core.interactiveshell import InteractiveShell

def write(factor):
    source = f"class Model:\\n    def scale(self):\\n        return {factor}\\n"
    pathlib.Path("edited.py").write_text(source)
    os.utime("edited.py", (2e9 + factor, 2e9 + factor))

write(1)
shell = InteractiveShell.instance()
for cell in ["%load_ext autoreload", "%autoreload 2", "import edited; model = edited.Model()", '''
from trainer.native.tracing.trace import PythonTrace
loss = lambda: model.scale()
with PythonTrace({"the loss": loss}) as trace:
    loss()
''', "other = 1", "print(trace.impurity, trace.guards.changed())"]:
    shell.run_cell(cell).raise_error()
write(2)
shell.run_cell("print(loss(), trace.guards.changed())").raise_error()
"""


def test_code_that_ipython_reloads_is_a_change(tmp_path):
    pytest.importorskip("IPython")
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", NOTEBOOK]
    before, after = subprocess.check_output(command, env=environment, text=True, timeout=120).splitlines()
    assert before == "None None"
    assert after.startswith("2 ") and "scale" in after


def test_a_store_that_the_interpreter_has_specialised_is_a_change():
    class Settings:
        pass

    def store(value):
        settings.scale = value

    settings, checks = Settings(), core.Checks((int,))
    store(0)
    checks.add_namespace(vars(settings), ({"scale"},))
    for count in range(200):
        store(count % 2)
        assert checks.first_failure(0) == (0 if count % 2 else -1)
