"""A forward pass over a data set without learning: `run.evaluate`."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import main_output, map_tensors
from trainer.core.devices import for_float64, widest
from trainer.core.errors import RunError, UsageError
from trainer.core.log import logger
from trainer.core.randomness import fork_rng
from trainer.data.batches import Batch
from trainer.data.pipeline import Pipeline
from trainer.data.sets import Arrays, Data, Indexed
from trainer.distributed.sharding import FullySharded
from trainer.distributed.workers import Workers
from trainer.engines.diagnosis import bad_rows
from trainer.engines.step import Step, Update
from trainer.native.predicting import Predictor
from trainer.networks.activations import evaluating
from trainer.networks.calling import arguments_for
from trainer.networks.losses import apart, is_known
from trainer.networks.objective import linked
from trainer.networks.results import Result

_FIELDS = [field.name for field in fields(Result)]


@dataclass
class Evaluated:
    """One batch. The set's loss is the sum of `loss` over the sum of `weight`."""

    outputs: Any
    targets: Any  # in the user's units
    loss: Any
    weight: Any
    class_axis: int
    link: str
    ignore_index: int
    whole: Any  # the network's outputs, of which `outputs` may be only the logits
    predictions: Callable[[int], Any]  # of the class axis: the outputs after the loss's link, in the user's units
    parts: dict[str, tuple[Any, Any]]  # each named loss, and each part that a loss returns, as a `loss` and a `weight`
    summands: tuple[str, ...] = ()  # with named losses, the parts whose means add up to the set's loss
    sample_weights: Tensor | None = None
    inputs: Any = None


class Evaluator:
    def __init__(self, step: Step, pipeline: Pipeline, batch_size: int, seed: int, engine: str) -> None:
        self._updates, self._precision, self._pipeline = step.updates, step.precision, pipeline
        self._strategy = step.strategy
        self._context: Callable[[], AbstractContextManager[None]] = nullcontext
        self._batch_size, self._seed, self._has_warned = batch_size, seed, False
        self._may_be_native = (
            engine != "torch" and step.precision.name == "float32" and step.precision.device.type == "cpu"
        )
        self._must_gain = engine == "auto"
        self._own = self._other = Predictor(step.network, self._must_gain)  # and that of the last other network

    @contextmanager
    def inside(self, context: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Until this ends, each pass is made inside a new `context()`."""
        self._context = context
        try:
            yield
        finally:
            self._context = nullcontext

    def _predictor(self, network: nn.Module) -> Predictor | None:
        if not self._may_be_native:
            return None
        found = next((each for each in (self._own, self._other) if each.network is network), None)
        if found is None:
            found = self._other = Predictor(network, self._must_gain)
        found.begin()
        return found

    def _larger(self, predictor: Predictor | None, data: Data) -> int:
        """A recorded network treats each sample alone, so the size of its batches is free."""
        if (
            not (predictor and isinstance(data, Arrays))
            or data.spec.whole
            or not all(is_known(u.objective.loss) for u in self._updates)
        ):
            return self._batch_size
        return predictor.batch_size(
            lambda size: arguments_for(predictor.network, next(data.batches(size)).inputs), self._batch_size
        )

    def __call__(
        self, network: nn.Module, data: Data, workers: Workers | None = None, batch_size: int | None = None
    ) -> Generator[Evaluated, None, None]:
        """In evaluation mode. Close the iterator if you leave it early."""
        if not data.is_repeatable:
            raise UsageError("its data is an iterator, which can be read only once; give a list or a DataLoader")
        is_spread = workers and isinstance(self._strategy, FullySharded) and self._strategy.is_spread(network)
        sharding: Any = self._strategy if is_spread else None
        predictor = None if sharding else self._predictor(network)

        def evaluated(batch: Batch) -> list[Evaluated]:
            with predictor.active() if predictor else nullcontext():
                return [self._evaluated(update, network, batch) for update in self._updates]

        with fork_rng(self._seed), torch.no_grad(), evaluating(network), self._context(), ExitStack() as stack:
            for update in self._updates:
                stack.enter_context(update.objective.observing())
            before = 0  # rows
            batches = data.batches(batch_size or self._larger(predictor, data), workers)
            results: Iterator[tuple[Batch, list[Evaluated]]] = ((batch, evaluated(batch)) for batch in batches)
            if sharding:
                results = sharding.in_lockstep(network, batches, lambda: next(data.batches(1)), evaluated)
            for index, (batch, each) in enumerate(results):
                for bad in (one for one in each if not math.isfinite(one.loss)):
                    self._report(batch, bad.outputs, _place(data, workers, index, before, batch, bad.outputs))
                before += batch.rows
                shown = next((one for one in each if one.outputs is not None), each[0])
                shown.parts = {name: pair for one in each for name, pair in one.parts.items()}
                shown.summands = tuple(update.name for update in self._updates if update.name)
                yield shown

    def _evaluated(self, update: Update, network: Any, batch: Batch) -> Evaluated:
        objective = update.objective
        with self._precision.autocast():
            result = objective.observe(network, batch.inputs, batch.targets)
        result.weight = result.labels if result.weight is None else result.weight
        weight: Any = map_tensors(for_float64, objective.weight(batch)) if result.weight is None else None
        if widest(self._precision.device) is not torch.float64:  # which scores are summed in
            result = Result(**{name: map_tensors(for_float64, getattr(result, name)) for name in _FIELDS})
            batch = Batch(batch.inputs, map_tensors(for_float64, batch.targets), batch.rows)
        outputs, weight = result.outputs, weight if result.weight is None else result.weight

        def weighed(mean: Any) -> Any:
            total = torch.as_tensor(mean, dtype=torch.float64) * weight
            return total if type(weight) is int else torch.where(torch.as_tensor(weight == 0), 0, total)  # it is NaN

        total = result.loss.double() if objective.is_summed and result.weight is None else weighed(result.loss)
        parts = {update.name: (total, weight)} if update.name else {}
        parts |= {name: (weighed(mean), weight) for name, mean in result.parts.items()}
        targets = self._pipeline.restore_targets(batch.targets if result.targets is None else result.targets)
        if lacks_a_column(outputs, targets):  # a scorer's `predictions - targets` would broadcast
            targets = targets.unsqueeze(-1)

        def predict(axis: int) -> Any:
            return self._pipeline.restore_targets(linked(outputs, objective.link, axis))

        meaning = (objective.class_axis, objective.link, objective.ignore_index)
        whole = outputs if result.whole is None else result.whole
        return Evaluated(
            outputs,
            targets,
            total,
            weight,
            *meaning,
            whole,
            predict,
            parts,
            (),
            apart(objective.loss, batch.targets)[1],
            batch.inputs,
        )

    def _report(self, batch: Batch, outputs: Any, place: str) -> None:
        if (main := main_output(outputs)) is not None and main.isnan().any():
            is_data = len(bad_rows(batch.inputs, batch.rows))
            cause = "their inputs are not finite; mend the data" if is_data else "try a lower lr"
            raise RunError(f"the network's outputs are NaN for {place}: {cause}")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"the validation loss is not finite for {place}, and so neither is its score")


def _place(data: Data, workers: Workers | None, index: int, before: int, batch: Batch, outputs: Any) -> str:
    rank, count = (workers.rank, workers.count) if workers else (0, 1)
    if not isinstance(data, Indexed):
        return f"batch {index * count + rank} (counted from 0)"
    rows = torch.arange(data.size).tensor_split(count)[rank][before : before + batch.rows]
    bad = bad_rows([outputs, batch.targets], len(rows))
    return data.place(rows[bad] if len(bad) else rows)


def lacks_a_column(outputs: Any, targets: Any) -> bool:
    return isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.shape == (*targets.shape, 1)
