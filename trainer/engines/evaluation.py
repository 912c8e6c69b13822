"""A forward pass over a data set without learning: `run.evaluate`."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import main_output, map_tensors
from trainer.core.devices import to_float64_device, widest_float_dtype
from trainer.core.errors import RunError, UsageError
from trainer.core.log import logger
from trainer.core.randomness import fork_rng, in_background_thread
from trainer.data.batching.batch import Batch
from trainer.data.batching.datasets import ArrayData, Data, IndexedData
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.distributed.fsdp import FullySharded
from trainer.distributed.workers import Workers
from trainer.engines.diagnosis import non_finite_rows
from trainer.engines.step import Step, Update
from trainer.native.replaying.inference import InferenceCalls
from trainer.native.tracing.trace import ignore_module
from trainer.networks.forward_calls import call_network
from trainer.networks.graph import values_per_sample
from trainer.networks.label_counts import ignored_label
from trainer.networks.loss_result import LossResult
from trainer.networks.losses import Quantile, is_standard_loss, split_weights
from trainer.networks.objective import apply_link, inspecting
from trainer.networks.row_mixing import row_mixing

ignore_module(__name__)

_Context = Callable[[], AbstractContextManager[None]]
_FEWEST_BATCHES = 4  # A shorter set is not worth a recording.
_LARGEST_BATCH = 4096
_LARGEST_BATCH_BYTES = 32 << 20


@dataclass
class EvaluatedBatch:
    """The results of evaluating one batch. The set's loss is the sum of `loss` over the sum of `weight`."""

    outputs: Any
    targets: Any  # in the user's units
    loss: Any
    weight: Any
    class_axis: int
    link: str
    ignore_index: int
    whole: Any  # the network's outputs, of which `outputs` may be only the logits
    predictions: Callable[[int], Any]  # given the class axis, the outputs after the loss's link, in the user's units
    parts: dict[str, tuple[Any, Any]]  # each named loss, and each part that a loss returns, as a `loss` and a `weight`
    summands: tuple[str, ...] = ()  # with named losses, the parts whose means add up to the set's loss
    sample_weights: Tensor | None = None
    inputs: Any = None


class Evaluator:
    def __init__(
        self, step: Step, pipeline: Pipeline, batch_size: int, seed: int, engine: str, context: _Context
    ) -> None:
        self._updates = step.updates
        self._precision = step.precision
        self._strategy = step.strategy
        self._pipeline = pipeline
        self._batch_size = batch_size
        self._seed = seed
        self._context = context  # Each pass is made in a new one.
        self._has_warned = False
        self._may_be_native = (
            engine != "torch" and step.precision.device.type == "cpu" and step.precision.name != "float16"
        )
        self._network = step.network
        self._calls: dict[nn.Module, InferenceCalls] = {}  # for that network and the last other one, such as an average

    @contextmanager
    def inside(self, context: _Context) -> Iterator[None]:
        """Makes each pass inside a new `context()`, for as long as this context lasts."""
        earlier, self._context = self._context, context
        try:
            yield
        finally:
            self._context = earlier

    def __call__(
        self, network: nn.Module, data: Data, workers: Workers | None = None, batch_size: int | None = None
    ) -> Generator[EvaluatedBatch, None, None]:
        """Yields the results of each batch, in evaluation mode. Close the iterator if you leave it early."""
        if data.is_iterator:
            raise UsageError("its data is an iterator, which can be read only once; give a list or a DataLoader")
        sharding = None
        if workers and isinstance(self._strategy, FullySharded) and self._strategy.has_sharded_weights(network):
            sharding = self._strategy
            sharding.replicas.broadcast_tensors(network.buffers())
        size = data.batch_size or batch_size or self._batch_size
        is_short = (data.size or math.inf) < _FEWEST_BATCHES * size
        calls = None if sharding or is_short else self._native_calls(network)

        def evaluate(batch: Batch) -> list[EvaluatedBatch]:
            by_loss = [self._evaluate_loss(update, network, batch, calls) for update in self._updates]
            if any(each.training for each in evaluating):  # The loss has called `train()`, as adversarial ones do.
                unchanged.close()
                unchanged.enter_context(inspecting(network, objectives))
            return by_loss

        objectives = [update.objective for update in self._updates]
        context = nullcontext() if in_background_thread() else self._context()  # There, training goes on meanwhile.
        with fork_rng(self._seed), torch.no_grad(), context, ExitStack() as unchanged, ExitStack() as stack:
            unchanged.enter_context(inspecting(network, objectives))
            evaluating = [each for each in network.modules() if not each.training]
            if calls:
                calls.begin_pass()
                stack.callback(calls.end_pass)
            batches = data.batches(batch_size or self._batch_size, workers)
            if calls and not batch_size and isinstance(data, ArrayData) and self._has_standard_losses():
                batches = self._growing_batches(network, data, workers or Workers(), calls)
            if sharding:
                results = sharding.evaluate_in_lockstep(batches, lambda: next(data.batches(1)), evaluate)
            else:
                results = ((batch, evaluate(batch)) for batch in batches)
            rows_before = 0
            for index, (batch, by_loss) in enumerate(results):
                for each in by_loss:
                    if not math.isfinite(each.loss):
                        place = _describe_place(data, workers, index, rows_before, batch, each.outputs)
                        self._report_non_finite(batch, each.outputs, place)
                rows_before += batch.rows
                yield self._combined(by_loss)

    def _native_calls(self, network: nn.Module) -> InferenceCalls | None:
        if not self._may_be_native:
            return None
        known = self._calls  # It is replaced and never changed, since validation may run in other threads too.
        if network in known:
            return known[network]
        calls = InferenceCalls()
        self._calls = {each: kept for each, kept in known.items() if each is self._network} | {network: calls}
        return calls

    def _has_standard_losses(self) -> bool:
        return all(is_standard_loss(update.objective.loss) for update in self._updates)

    def _growing_batches(
        self, network: nn.Module, data: ArrayData, workers: Workers, calls: InferenceCalls
    ) -> Iterator[Batch]:
        """Yields two batches of the run's size, and then larger ones if those show that the scores stay the same."""
        rows = torch.arange(data.size).tensor_split(workers.count)[workers.rank]
        size = data.batch_size or self._batch_size
        values = values_per_sample(network)
        if values and 0 < len(rows) <= min(_LARGEST_BATCH, _LARGEST_BATCH_BYTES // (4 * values)):
            yield from data.load([rows], 0)  # Nothing has to be shown, and a short pass is mostly overhead.
            return
        first, rest = rows[: 2 * size], rows[2 * size :]
        yield from data.load(first.split(size) if len(first) else (), 0)
        if len(rest) > size and calls.last_bytes and _treats_samples_alone(network, data, first):
            size *= max(1, min(_LARGEST_BATCH // size, _LARGEST_BATCH_BYTES // calls.last_bytes))
        yield from data.load(rest.split(size) if len(rest) else (), 0)

    def _evaluate_loss(
        self, update: Update, network: Any, batch: Batch, calls: InferenceCalls | None
    ) -> EvaluatedBatch:
        objective = update.objective

        def evaluate(arguments: Any) -> LossResult:
            with self._precision.autocast():
                return objective.evaluate(network, *arguments)

        arguments = (batch.inputs, batch.targets)
        result = calls(evaluate, objective.roots(network), arguments, update.name) if calls else evaluate(arguments)
        if result.weight is None:
            result.weight = result.label_count
        weight = map_tensors(to_float64_device, objective.weight(batch) if result.weight is None else result.weight)
        if widest_float_dtype(self._precision.device) is not torch.float64:  # Scores are summed in float64.
            result = LossResult(
                **{f.name: map_tensors(to_float64_device, getattr(result, f.name)) for f in fields(LossResult)}
            )
            batch = Batch(batch.inputs, map_tensors(to_float64_device, batch.targets), batch.rows)

        is_summed = objective.is_summed and result.weight is None
        total = result.loss.double() if is_summed else _sum_from_mean(result.loss, weight)
        parts = {update.name: (total, weight)} if update.name else {}
        parts |= {name: (_sum_from_mean(mean, weight), weight) for name, mean in result.parts.items()}

        outputs = objective.predicted_output.chosen_from(result.outputs)
        targets = self._pipeline.restore_targets(batch.targets if result.targets is None else result.targets)
        if _lacks_last_axis(targets, outputs):  # A scorer's `predictions - targets` would broadcast.
            targets = targets.unsqueeze(-1)

        def predictions(axis: int) -> Any:
            linked = apply_link(outputs, objective.link, axis)
            if isinstance(objective.loss, Quantile):
                return self._pipeline.restore_quantiles(linked)
            return self._pipeline.restore_targets(linked)

        return EvaluatedBatch(
            outputs=outputs,
            targets=targets,
            loss=total,
            weight=weight,
            class_axis=objective.class_axis,
            link=objective.link,
            ignore_index=ignored_label(result, targets, objective.ignore_index),
            whole=result.outputs if result.full_output is None else result.full_output,
            predictions=predictions,
            parts=parts,
            sample_weights=split_weights(objective.loss, batch.targets)[1],
            inputs=batch.inputs,
        )

    def _combined(self, by_loss: list[EvaluatedBatch]) -> EvaluatedBatch:
        """Returns the results of the first loss that has outputs, with the parts of all the losses."""
        combined = next((each for each in by_loss if each.outputs is not None), by_loss[0])
        combined.parts = {name: part for each in by_loss for name, part in each.parts.items()}
        combined.summands = tuple(update.name for update in self._updates if update.name)
        return combined

    def _report_non_finite(self, batch: Batch, outputs: Any, place: str) -> None:
        """Raises if the outputs are NaN, or the targets not finite. If only the loss is not finite, it warns once."""
        if (main := main_output(outputs)) is not None and main.isnan().any():
            has_bad_inputs = len(non_finite_rows(batch.inputs, batch.rows))
            cause = "their inputs are not finite; mend the data" if has_bad_inputs else "try a lower lr"
            raise RunError(f"the network's outputs are NaN for {place}: {cause}")
        if len(non_finite_rows(batch.targets, batch.rows)):
            raise RunError(f"the validation loss is not finite for {place}, and nor are their targets; mend the data")
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"the validation loss is not finite for {place}, and so neither is its score")


def _treats_samples_alone(network: nn.Module, data: ArrayData, rows: Tensor) -> bool:
    """Returns whether some rows get the same outputs alone as among others."""

    def outputs_of(chosen: slice) -> Tensor | None:
        return main_output(call_network(network, data.take(rows[chosen]).inputs))

    middle = len(rows) // 2
    mixing = row_mixing(network, outputs_of, len(rows), slice(middle, middle + max(2, len(rows) // 4)))
    return mixing is not None and mixing <= 1e-5


def _sum_from_mean(mean: Any, weight: Any) -> Any:
    total = torch.as_tensor(mean, dtype=torch.float64) * weight
    if type(weight) is int:
        return total
    return torch.where(torch.as_tensor(weight == 0), 0, total)  # With every target ignored, the mean is NaN.


def _describe_place(
    data: Data, workers: Workers | None, index: int, rows_before: int, batch: Batch, outputs: Any
) -> str:
    """Names the rows of this worker's batch `index` that are not finite, or else all its rows, or else the batch."""
    workers = workers or Workers()
    if not isinstance(data, IndexedData):
        return f"batch {index * workers.count + workers.rank} (counted from 0)"
    own_rows = torch.arange(data.size).tensor_split(workers.count)[workers.rank]
    rows = own_rows[rows_before : rows_before + batch.rows]
    bad = non_finite_rows([outputs, batch.targets], len(rows))
    return data.place(rows[bad] if len(bad) else rows)


def _lacks_last_axis(targets: Any, outputs: Any) -> bool:
    """True if the outputs have the targets' shape and then an axis of size 1."""
    return isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.shape == (*targets.shape, 1)
