"""Runs a module's `validation_step` or `test_step` over its loaders, with all their hooks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer import keys
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.core.randomness import fork_rng
from trainer.data.batching.datasets import Data
from trainer.engines.step import PrecisionPolicy
from trainer.hooks.signals import is_signalled
from trainer.lightning.loaders import as_data, batch_count, in_turn
from trainer.lightning.logged import Series
from trainer.lightning.overrides import is_overridden, reads_batch_index, takes_batch_index
from trainer.lightning.stand_in import Given, StandInTrainer
from trainer.lightning.training_step import attached
from trainer.native.replaying.inference import InferenceCalls
from trainer.registry.patterns import overlap
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.options import option

_FEWEST_BATCHES = 4  # A shorter set is not worth a recording.


@contextmanager
def closing_epoch(trainer: StandInTrainer) -> Iterator[list[tuple[Series, Tensor]]]:
    """Reduces the stage's logged values. What the block logs is added to them, and at once to `callback_metrics`."""
    logged = trainer.logged[trainer.stage]
    module = trainer.lightning_module
    logged.begin_batch(None)
    values = logged.epoch_values(module, trainer.workers, [])

    def note(series: Series) -> None:
        if (value := logged.epoch_value(series, module)) is not None:
            trainer.note_epoch_value(series, value)

    for each in values:
        trainer.note_epoch_value(*each)
    logged.context.on_closing_value = note
    try:
        yield values
    finally:
        logged.context.on_closing_value = None
    values += logged.epoch_values(module, trainer.workers, [series for series, _ in values])
    for each in values:
        trainer.note_epoch_value(*each)
    trainer.send_to_loggers({} if trainer.sanity_checking else {s.names("epoch")[-1]: value for s, value in values})


def check_reads(registry: Registry, prefix: str, logged: Iterable[str] = ()) -> None:
    """Raises if a hook reads a key under `prefix` that the module does not log, which cannot be known beforehand."""
    known = [*registry.select(f"{prefix}.*"), *(f"{prefix}.{key}" for key in logged)]
    for name, hook in registry[keys.HOOKS].items():
        for key in registry[keys.HOOK_READS](name) if option(hook, "enabled") else ():
            if key.startswith(f"{prefix}.") and not any(overlap(key, each) for each in known) and "*" not in key:
                raise UsageError(f"hook {name} reads {key}, which the module has not logged; {suggestion(key, known)}")


class _Step:
    """One of the module's steps as a function of the batch alone, which the kernels can replay."""

    def __init__(self, given: Given, method: str) -> None:
        self._given = given
        self._method = method
        self._takes_index = takes_batch_index(getattr(given.module, method))

    def __call__(self, batch: Any, index: int, loader: tuple[int, ...], keeps_output: bool) -> Any:
        trainer = self._given.active
        precision = PrecisionPolicy(self._given.run_options.precision, trainer.lightning_module.device)
        trainer.logged[trainer.stage].begin_batch(batch, *loader)
        with precision.autocast():
            output = trainer.call_module(self._method, batch, *[index] * self._takes_index, *loader)
        return output if keeps_output else None


class Evaluation:
    """Lightning's evaluation loop. `kind` is "validation" or "test"."""

    def __init__(self, given: Given, kind: str) -> None:
        self._given = given
        self._kind = kind
        self._step = _Step(given, f"{kind}_step")
        self._reads_index = reads_batch_index(given.module, f"{kind}_step")
        self._calls = InferenceCalls()

    def __deepcopy__(self, memo: Any) -> "Evaluation":
        return Evaluation(self._given, self._kind)

    def run(self, module: Any, sets: list[Data], stage: str, limit: int | None = None) -> dict[str, float]:
        """Returns the logged values by their keys."""
        trainer: StandInTrainer = self._given.active
        kind = self._kind
        logged = trainer.logged[stage]
        modes = [(each, each.training) for each in module.modules()]
        outer_stage = trainer.stage
        trainer.set_stage(stage)
        try:
            with attached(trainer, module), torch.no_grad():
                trainer.call_module(f"on_{kind}_model_eval")
                trainer.call(f"on_{kind}_start")
                trainer.call(f"on_{kind}_epoch_start")
                for number, data in enumerate(sets):
                    self._run_loader(trainer, data, (number,) if len(sets) > 1 else (), limit)
                with closing_epoch(trainer) as values:
                    trainer.call(f"on_{kind}_epoch_end")
                trainer.call(f"on_{kind}_end")
                if is_overridden(module, f"on_{kind}_model_train"):
                    modes = []
                    trainer.call_module(f"on_{kind}_model_train")
        finally:
            logged.clear(module)
            trainer.set_stage(outer_stage)
            for each, mode in modes:
                each.training = mode
        return {logged.key(series.name + series.suffix): value.item() for series, value in values}

    def _run_loader(self, trainer: StandInTrainer, data: Data, loader: tuple[int, ...], limit: int | None) -> None:
        options = self._given.run_options
        module = trainer.lightning_module
        start, end = (f"on_{self._kind}_batch_{each}" for each in ("start", "end"))
        has_hooks = trainer.is_listened_to(start, end)
        may_be_native = options.engine != "torch" and module.device.type == "cpu" and options.precision != "float16"
        is_worth_it = min(limit or math.inf, batch_count(data)) >= _FEWEST_BATCHES and not self._reads_index
        is_native = may_be_native and is_worth_it and module is self._given.module
        step = functools.partial(self._step, loader=loader, keeps_output=has_hooks)
        roots = {"the module": module, "the step": self._step}
        self._calls.begin_pass()
        try:
            with closing(each for each in data.batches(options.batch_size, trainer.workers)) as batches:
                for index, each in enumerate(itertools.islice(batches, limit)):
                    batch = trainer.transfer(each.inputs, sum(loader))
                    if has_hooks:
                        trainer.logged[trainer.stage].begin_batch(batch, *loader)
                        trainer.call(start, batch, index, *loader)
                    if is_native:
                        key = (trainer.stage, loader, has_hooks)
                        output = self._calls(functools.partial(step, index=0), roots, batch, key)
                    else:
                        output = step(batch, index)
                    if has_hooks:
                        trainer.call(end, output, batch, index, *loader)
        finally:
            self._calls.end_pass()


class LightningValidation(Hook):
    """Publishes what `validation_step` and its hooks log as `scores.<run>.*`, for the `network` at that key."""

    state_id = "LightningValidation"
    always: tuple[str, ...] = ("stop", "finish")
    scope = "together"
    _kind = "validation"

    def __init__(self, given: Given, run: str, data: str | None = None, network: str = "network.self") -> None:
        """`data` names one of the run's sets, in place of all the validation loaders."""
        self._given = given
        self._run = run
        self._data = data
        self._network = network
        self._evaluation = Evaluation(given, self._kind)
        self._scored: int | None = None  # a fingerprint of the weights that it has last scored
        self._has_checked_reads = False
        self.reads = (network,)
        self.writes = (f"scores.{run}.*",)
        self._is_due: Callable[[StandInTrainer], bool] | None = None

    @property
    def network(self) -> str:
        return self._network

    def add(self, *_: Any) -> str:
        raise UsageError(f"a Lightning module is scored by its own {self._kind}_step; log the metric there")

    def take_scorers(self, other: Any) -> None:
        """Does nothing, since it has none."""

    def only_when(self, is_due: Callable[[StandInTrainer], bool]) -> None:
        self._is_due = is_due

    def setup(self, registry: Registry) -> None:
        if option(self, "background"):
            raise UsageError("a Lightning module's hooks cannot run in the background; set background = false")

    def invoke(self, registry: Registry) -> None:
        if registry[keys.PHASE] == "update":
            if self._is_due is None or self._is_due(self._given.active):
                self.score(registry)
        elif not is_signalled(registry):
            is_stale = self._scored != registry[keys.FINGERPRINT](registry[self._network])
            if registry[keys.WORKERS].broadcast(is_stale):
                self.score(registry)

    def score(self, registry: Registry) -> None:
        network = registry[self._network]
        with fork_rng(registry["run.seed"]):
            scores = self._evaluate(registry, network)
        for key, value in scores.items():
            registry[f"scores.{self._run}.{key}"] = value
        self._scored = registry[keys.FINGERPRINT](network)
        if not self._has_checked_reads:
            self._has_checked_reads = True
            check_reads(registry, f"scores.{self._run}")

    def _evaluate(self, registry: Registry, network: Any) -> dict[str, float]:
        trainer = self._given.active
        if trainer.strategy.loss or is_overridden(network, "on_validation_model_zero_grad"):
            trainer.call_module("on_validation_model_zero_grad")
        sets = [registry[keys.data(self._data)]] if self._data else self._given.sets["val"]
        # The callbacks follow the run's own validation, and would take another's scores for those.
        # They see no closing validation that Lightning would not make, unless it is the only one.
        phase = registry[keys.PHASE]
        is_extra = phase == "finish" or (phase == "stop" and self._scored is not None and not trainer.is_stopping)
        is_main = self._run == "validation" and not is_extra and trainer.is_fitting
        with trainer.keeping_apart(not is_main):
            return self._evaluation.run(network, sets, "validate")

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self._scored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state["scored"]


class LightningTest(LightningValidation):
    """Runs `test_step` on the final weights. As under Lightning, its data is set up only then."""

    state_id = "LightningTest"
    every = "finish"
    always = ()
    _kind = "test"

    def _evaluate(self, registry: Registry, network: Any) -> dict[str, float]:
        given = self._given
        trainer = given.active
        trainer.set_stage("test")
        trainer.set_up("test")
        try:
            if given.datamodule is not None or given.loaders.get("test") is None:
                source = given.datamodule if is_overridden(given.datamodule, "test_dataloader") else given.module
                given.loaders["test"] = source.test_dataloader()
            sets = [as_data(each, given.options.limit_test_batches, network) for each in in_turn(given.loaders["test"])]
            for data in sets:
                data.to(network.device)
                if given.workers.count > 1:
                    data.compare(given.workers)
            given.sets["test"] = sets
            return self._evaluation.run(network, sets, "test") if sets else {}
        finally:
            trainer.tear_down("test")
            trainer.set_stage("train")
