"""Checks of the network, the losses, the data and the hooks' schedules, which are made before step 1."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.core.containers import main_output
from trainer.core.errors import TrainerError, UsageError, error_context
from trainer.core.labels import check_labels
from trainer.core.randomness import fork_rng
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.data.batching.datasets import ArrayData, Data, MemoryMappedData
from trainer.data.batching.map_style import MapStyleData
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.step import PrecisionPolicy, Step
from trainer.networks.forward_calls import call_network
from trainer.networks.losses import conform_targets, is_standard_loss, split_weights
from trainer.networks.objective import BatchLoss, Objective, inspecting
from trainer.networks.target_checks import check_target_range
from trainer.registry.tree import Registry, nodes_of
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Counters


def check_step(
    step: Step, sets: Mapping[str, Data], batcher: Batcher, hooks: Iterable[ScheduledHook], steps: float
) -> None:
    """Raises if the network or a loss fails on the data, or would fail on an epoch's last batch within `steps`."""
    may_reshape_batch = any(not each.hook.keeps_shape and each.options.phase == "batch" for each in hooks)
    if not may_reshape_batch:
        for update in step.updates:
            _try_first_rows(step.network, update.objective, step.precision, sets, batcher.batch_size)
    if steps >= (batcher.steps_after(0) or 0):
        _check_last_batch(step.network, step.updates[0].objective, step.precision, batcher)


def _try_first_rows(
    network: nn.Module, objective: Objective, precision: PrecisionPolicy, sets: Mapping[str, Data], batch_size: int
) -> None:
    """Tries the network and the loss on a few rows of each set of arrays, and checks all its targets."""
    for name, data in sets.items():
        if not isinstance(data, ArrayData | MemoryMappedData) or isinstance(objective.loss, BatchLoss):
            continue
        with (
            error_context(f"data.{name}"),
            fork_rng(),
            torch.no_grad(),
            inspecting(network, [objective]),
            precision.autocast(),
        ):
            batch = next(data.batches(min(2, batch_size)))
            try:
                outputs = call_network(network, batch.inputs)
                _check_targets(objective, data, batch, main_output(outputs), is_train=name == "train")
                objective.from_outputs(outputs, batch.targets)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, TrainerError):
                    raise
                if "require grad" in str(error):  # The loss takes gradients itself, which this trial does not allow.
                    continue
                shape = getattr(batch.inputs, "shape", None)
                given = f", of {batch.inputs.dtype} {tuple(shape)}" if shape else ""
                notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
                raise UsageError(f"the network or the loss fails on its first rows{given}: {error}{notes}") from error


def _check_targets(objective: Objective, data: Data, batch: Batch, outputs: Any, is_train: bool) -> None:
    """Raises if the targets do not suit the loss. It also notes whether each training row counts once in the loss."""
    loss = objective.loss
    targets, weights = split_weights(loss, data.targets if isinstance(data, ArrayData) else batch.targets)
    if weights is not None:
        _check_sample_weights(weights, data)
    is_unweighted_train = is_train and weights is None and isinstance(data, ArrayData)
    if isinstance(data, ArrayData):
        check_target_range(loss, targets)
    if is_unweighted_train and is_standard_loss(loss) and not objective.takes_labels:
        objective.counts_rows = True
    if not (objective.takes_labels and isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return
    labels = conform_targets(loss, torch.empty(len(targets), *outputs.shape[1:], device="meta"), targets)
    classes = outputs.shape[objective.class_axis]
    if data.labels and classes != len(data.labels):
        may_lack_last_classes = classes > len(data.labels) and data.labels[0] == 0
        if not may_lack_last_classes:
            raise UsageError(
                f"it has {len(data.labels)} labels but the network {classes} outputs; "
                f"make the last layer's size {len(data.labels)}"
            )
    if loss.weight is not None and len(loss.weight) != classes:
        raise UsageError(f"the loss has {len(loss.weight)} class weights for {classes} classes")
    check_labels(labels, classes, loss.ignore_index)
    if is_unweighted_train and loss.weight is None:
        objective.counts_rows = labels.ndim == 1 and not bool((labels == loss.ignore_index).any())


def _check_sample_weights(weights: Tensor, data: Data) -> None:
    is_valid = weights.isfinite() & (weights >= 0)
    first_invalid = (~is_valid).nonzero()[:1, 0]
    if len(first_invalid):
        raise UsageError(
            f"{data.place(first_invalid)} has the weight {weights[first_invalid].item():g}; "
            "a sample's weight is a number from 0 up"
        )
    if isinstance(data, ArrayData) and not weights.any():
        raise UsageError("every sample has the weight 0; give some a weight")


def _check_last_batch(network: nn.Module, objective: Objective, precision: PrecisionPolicy, batcher: Batcher) -> None:
    """Raises if an epoch ends with a batch of one row, which gives a batch norm a single value for each channel."""
    norms: dict[nn.Module, str] = {
        module: name for name, module in network.named_modules() if isinstance(module, _BatchNorm) and module.training
    }
    failing: list[str] = []

    def check_input(module: nn.Module, inputs: Any) -> None:
        if inputs and inputs[0].numel() == inputs[0].shape[1]:
            failing.append(norms[module])

    with ExitStack() as stack:
        stack.enter_context(fork_rng())
        if not norms or (batch := batcher.batch_of_one()) is None:
            return
        for context in (torch.no_grad(), inspecting(network, [objective]), precision.autocast()):
            stack.enter_context(context)
        for module in norms:
            stack.enter_context(module.register_forward_pre_hook(check_input))
        with suppress(RuntimeError, ValueError, TypeError):  # It may take a batch hook to make the batch fit.
            objective.evaluate(network, batch.inputs, batch.targets)
    if failing:
        data = batcher.data
        sizes = f"{data.size} samples in batches of {batcher.batch_size} leave" if data.size else "the data ends with"
        raise UsageError(
            f"{sizes} a batch of one, which the batch norm layers.{failing[0]} cannot train on; "
            "set drop_last = true, or change batch_size"
        )


def check_unaugmented(sets: Mapping[str, Data]) -> None:
    """Raises if a validation set would be augmented, since its scores would not be those of the model in use."""
    for name, data in sets.items():
        if name != "train" and isinstance(data, MapStyleData) and data.rows is not None and data.augments():
            raise UsageError(
                f"data.{name} is split from a data set that draws random numbers, so it would be augmented too. "
                "Give it a data set of its own, or augment only while the data set's attribute training is true. "
                "If the randomness is part of the task, set allow_augmented_validation = true"
            )


def check_hook_intervals(hooks: Iterable[ScheduledHook], data: Data, counters: Counters) -> None:
    """Raises for a hook whose schedule could not be followed however long the run is."""
    for hook in hooks:
        if not hook.options.enabled:
            continue
        after = hook.options.after
        until = hook.options.until
        if after and until and after.unit == until.unit and after.size > until.size:
            raise UsageError(f"hook {hook.name} has after = {after.text!r} and until = {until.text!r}; swap them")
        _check_epoch_interval(hook, data, counters)


def _check_epoch_interval(hook: ScheduledHook, data: Data, counters: Counters) -> None:
    """Raises if a hook is scheduled in epochs, and needs ends of epochs that the data does not make known."""
    options = hook.options
    in_epochs = [each for each in options.every if each.unit == "epochs"]
    has_enough_data = not data.is_iterator or (counters.total_steps or 0) <= (counters.steps_per_epoch or 0)
    if not in_epochs or (counters.steps_per_epoch is not None and has_enough_data):
        return
    remedy = 'schedule it in steps, such as every = "100 steps"'
    if not data.is_iterator:
        remedy = f"give the data a __len__, or {remedy}"
    if options.phase != "update":
        raise UsageError(
            f"hook {hook.name} runs inside an epoch's last step, which is not known beforehand in a stream "
            f"without a length; {remedy}"
        )
    runs_only_by_epoch = len(in_epochs) == len(options.every) and not options.always
    if runs_only_by_epoch and data.is_iterator and counters.total_epochs is None:
        raise UsageError(
            f"hook {hook.name} runs every {in_epochs[0].text}, but an iterator is all one epoch, "
            f"so it would not run during training; {remedy}"
        )


def declare_loss_parts(
    step: Step, data: Data, batcher: Batcher, hooks: Iterable[ScheduledHook], registry: Registry, losses: EpochLosses
) -> None:
    """Adds a key `train.<part>` for each further number that a loss returns, so that hooks may read it.

    The losses are tried only if a hook reads an unknown key, since the user's code may count its calls.
    """
    wanted = [key for hook in hooks for key in hook.options.reads if key.startswith("train.")]
    unknown = [key.removeprefix("train.") for key in wanted if not nodes_of(registry, key)]
    if not unknown:
        return
    function = getattr(step.updates[0].objective.loss, "function", None)
    if data.is_repeatable and not getattr(function, "has_late_parts", False):
        losses.expect(_loss_parts(step, data, batcher.batch_size))
    else:  # Trying a batch would use it up or not show them all, so the hooks are trusted.
        losses.expect(name for name in unknown if name.isidentifier())


def _loss_parts(step: Step, data: Data, batch_size: int) -> list[str]:
    """Returns the names of the further numbers that the losses return for the first batch."""
    names: list[str] = []
    with fork_rng(), step.inspecting(), step.precision.autocast():
        batch = next(data.batches(batch_size))
        for update in step.updates:
            names += update.objective.evaluate(step.network, batch.inputs, batch.targets).parts
    return names
