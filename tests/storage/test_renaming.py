"""Stored state outlives the names of the classes that it came from."""

import pytest
import torch
from support import assert_same, mlp, refused, small_run
from torch import nn

from trainer import Graph, Hook, Preprocessor, load_model
from trainer.core import catalogue
from trainer.core.names import state_id


def tally(name, **attributes):
    def invoke(self, registry):
        self._total = registry["shared.total"] = self._total + registry["run.step"]

    methods = {
        "invoke": invoke,
        "state_dict": lambda self: {"total": self._total},
        "load_state_dict": lambda self, state: setattr(self, "_total", state["total"]),
    }
    return type(name, (Hook,), {"every": "1 step", "_total": 0} | methods | attributes)()


def total_after_resuming(first, second, name="mine", **options):
    (run := small_run(out="run")).add_hook(first, "mine")
    run.fit(steps=3, resume=True)
    (run := small_run(out="run", **options)).add_hook(second, name)
    return run.fit(steps=5, resume=True)["shared.total"]


def test_a_renamed_hook_keeps_its_state(log):
    assert total_after_resuming(tally("Tally"), tally("Sum")) == 15
    assert not any("afresh" in line and "hook" in line for line in log)


@pytest.mark.parametrize(
    ("more", "name", "message"),
    [({"state_id": "Other"}, "mine", "was a Tally and is now a Other"), ({}, "other", "add it under the name mine")],
)
def test_a_resume_that_would_lose_a_hooks_state_is_refused_until_that_is_accepted(more, name, message):
    with refused(message, 'accept_changes = "hooks.mine"'):
        total_after_resuming(tally("Tally"), tally("Tally", **more), name)
    assert total_after_resuming(tally("Tally"), tally("Tally", **more), name, accept_changes="hooks.mine") == 4 + 5


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Silu(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Declared(nn.Module):
    state_id = "Swish"

    def forward(self, x):
        return x.sigmoid() * x


@pytest.mark.parametrize("kind", [Silu, Declared])
def test_a_renamed_layer_resumes(kind):
    small_run(mlp(Swish()), out="run").fit(steps=3)
    (resumed := small_run(mlp(kind()), out="run")).fit(steps=7, resume=True)
    (whole := small_run(mlp(Swish()))).fit(steps=7)
    assert_same(resumed, whole)


def test_a_layer_with_another_name_and_other_code_is_refused():
    small_run(mlp(Swish()), out="run").fit(steps=3)
    with refused("layers.1 was Swish and is now Square"):
        small_run(mlp(Square()), out="run").fit(steps=7, resume=True)


def test_a_renamed_preprocessor_is_known_by_its_state_id():
    def shift(name, **attributes):
        methods = {"fit": lambda self, x: setattr(self, "by", x.mean(0)), "transform": lambda self, x: x - self.by}
        return type(name, (Preprocessor,), methods | attributes)()

    small_run(preprocess=[shift("Shift")], out="run").fit(steps=3)
    with refused('give it state_id = "Shift"'):
        load_model("run", preprocess=[shift("Centre")])
    models = [load_model("run", preprocess=[each]) for each in (shift("Shift"), shift("Centre", state_id="Shift"))]
    assert torch.equal(*(model.predict(torch.ones(2, 6)).values for model in models))


def test_the_ids_of_our_own_classes_are_the_released_ones():
    from trainer.hooks import TorchSchedule, export, merge_workers
    from trainer.networks import layers, table_layers
    from trainer.scheduling.hook import FunctionHook

    defaults = small_run(out="unused").registry["hooks"].values()
    kinds = {catalogue.built_in("hooks", name) for name in catalogue.TYPES["hooks"]} | set(map(type, defaults))
    kinds |= {TorchSchedule, FunctionHook, export.Export, merge_workers.MergeWorkers, Graph}
    kinds |= {table_layers.Columns, table_layers.EmbeddingBag}
    kinds |= {kind for kind in vars(layers).values() if getattr(kind, "__module__", "") == layers.__name__}
    ids = [vars(kind).get("state_id") for kind in kinds if isinstance(kind, type) and kind.__name__[0] != "_"]
    assert sorted(ids, key=str) == sorted(RELEASED.split())
    assert state_id(Graph([{"type": "relu"}], (1,))) == "Graph"


RELEASED = """
Attention BatchNorm1d BatchNorm2d Checkpoint Control Conv1d Conv2d Dense EMA EarlyStop Elementwise Embedding Export
FunctionHook GRU GlobalAvgPool GradientCheck Graph LSTM Log Maximise Merge MergeWorkers Metric MetricsFile Progress RNN
Reshape RunFiles RunningMean SWA Signals Stop TensorBoard Timing TorchSchedule Validation
Columns Importance MLflow Prune Set Threshold Past Rollback WandB EmbeddingBag
"""
