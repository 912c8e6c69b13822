"""What is tried before step 1, apart from the hooks' own declarations."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.core.containers import main_output
from trainer.core.errors import TrainerError, UsageError, at
from trainer.core.randomness import fork_rng
from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.data.samples import Samples
from trainer.data.sets import Arrays, Data, Mapped
from trainer.engines.step import Precision, Step
from trainer.native.ops import check_labels
from trainer.networks.activations import evaluating
from trainer.networks.calling import call
from trainer.networks.losses import apart, conformed_targets, is_known
from trainer.networks.mistakes import check_target_range
from trainer.networks.objective import BatchLoss, Objective
from trainer.scheduling.scheduled import ScheduledHook
from trainer.scheduling.state import Counters


def dry_run(
    network: nn.Module, objective: Objective, precision: Precision, sets: Mapping[str, Data], batch_size: int
) -> None:
    """Tries the network and the loss on a few rows of each set of arrays, and checks all labels."""
    for name, data in sets.items():
        if not isinstance(data, Arrays | Mapped) or isinstance(objective.loss, BatchLoss):
            continue
        with at(f"data.{name}"), fork_rng(), torch.no_grad(), evaluating(network), precision.autocast():
            batch = next(data.batches(min(2, batch_size)))
            try:
                outputs = call(network, batch.inputs)
                _check_targets(objective, data, batch, main_output(outputs), is_train=name == "train")
                with objective.observing():
                    objective.of_outputs(outputs, batch.targets)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, TrainerError):
                    raise
                shape = getattr(batch.inputs, "shape", None)
                given = f", of {batch.inputs.dtype} {tuple(shape)}" if shape else ""
                notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
                raise UsageError(f"the network or the loss fails on its first rows{given}: {error}{notes}") from error


def _check_targets(objective: Objective, data: Data, batch: Batch, outputs: Any, is_train: bool) -> None:
    loss = objective.loss
    targets, weights = apart(loss, data.targets if isinstance(data, Arrays) else batch.targets)
    if weights is not None and len(bad := (~(weights.isfinite() & (weights >= 0))).nonzero()[:1, 0]):
        raise UsageError(
            f"{data.place(bad)} has the weight {weights[bad].item():g}; a sample's weight is a number from 0 up"
        )
    if weights is not None and isinstance(data, Arrays) and not weights.any():
        raise UsageError("every sample has the weight 0; give some a weight")
    is_train &= weights is None
    if isinstance(data, Arrays):
        check_target_range(loss, targets)
    if isinstance(data, Arrays) and is_known(loss) and not objective.takes_labels:
        objective.counts_rows |= is_train
    if not (objective.takes_labels and isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return
    labels = conformed_targets(loss, torch.empty(len(targets), *outputs.shape[1:], device="meta"), targets)
    classes = outputs.shape[objective.class_axis]
    if data.labels and classes != len(data.labels) and not (classes > len(data.labels) and data.labels[0] == 0):
        raise UsageError(
            f"it has {len(data.labels)} labels but the network {classes} outputs; "
            f"make the last layer's size {len(data.labels)}"
        )
    if loss.weight is not None and len(loss.weight) != classes:
        raise UsageError(f"the loss has {len(loss.weight)} class weights for {classes} classes")
    check_labels(labels, classes, loss.ignore_index)
    if is_train and isinstance(data, Arrays) and loss.weight is None:
        objective.counts_rows = labels.ndim == 1 and not bool((labels == loss.ignore_index).any())


def check_last_batch(network: nn.Module, objective: Objective, precision: Precision, batcher: Batcher) -> None:
    """Tries a batch of one row, if an epoch has one, to see whether a batch norm would get a single value."""
    norms = {m: n for n, m in network.named_modules() if isinstance(m, _BatchNorm) and m.training}
    starved: list[str] = []

    def look(module: nn.Module, inputs: Any) -> None:
        if inputs and inputs[0].numel() == inputs[0].shape[1]:
            starved.append(norms[module])  # type: ignore[index]

    with ExitStack() as stack:
        stack.enter_context(fork_rng())
        if not norms or (batch := batcher.batch_of_one()) is None:
            return
        for each in (torch.no_grad(), evaluating(network), objective.observing(), precision.autocast()):
            stack.enter_context(each)
        for module in norms:
            stack.enter_context(module.register_forward_pre_hook(look))
        with suppress(RuntimeError, ValueError, TypeError):  # a batch hook may be needed to make it fit
            objective.observe(network, batch.inputs, batch.targets)
    if starved:
        data = batcher.data
        sizes = f"{data.size} samples in batches of {batcher.batch_size} leave" if data.size else "the data ends with"
        raise UsageError(
            f"{sizes} a batch of one, which the batch norm layers.{starved[0]} cannot train on; "
            "set drop_last = true, or change batch_size"
        )


def check_unaugmented(sets: Mapping[str, Data]) -> None:
    """Scores on augmented samples are not those that the model will have in use."""
    for name, data in sets.items():
        if name != "train" and isinstance(data, Samples) and data.rows is not None and data.augments():
            raise UsageError(
                f"data.{name} is split from a data set that draws random numbers, so it would be augmented too. "
                "Give it a data set of its own, or augment only while the data set's attribute training is true. "
                'If the randomness is part of the task, set allow = "augmented_validation"'
            )


def check_hook_intervals(hooks: Iterable[ScheduledHook], data: Data, done: Counters) -> None:
    """Refuses a hook whose schedule could not be followed however long the run is."""
    for hook in (each for each in hooks if each.options.enabled):
        options, after, until = hook.options, hook.options.after, hook.options.until
        if after and until and after.unit == until.unit and after.size > until.size:
            raise UsageError(f"hook {hook.name} has after = {after.text!r} and until = {until.text!r}; swap them")
        in_epochs = [each for each in options.every if each.unit == "epochs"]
        is_length_right = data.is_repeatable or (done.total_steps or 0) <= (done.steps_per_epoch or 0)
        if not in_epochs or (done.steps_per_epoch is not None and is_length_right):
            continue
        remedy = (
            "give the data a __len__, or " * data.is_repeatable + 'schedule it in steps, such as every = "100 steps"'
        )
        if options.phase != "update":
            raise UsageError(
                f"hook {hook.name} runs inside an epoch's last step, which is not known beforehand in a stream "
                f"without a length; {remedy}"
            )
        is_idle = len(in_epochs) == len(options.every) and not options.always
        if is_idle and not data.is_repeatable and done.total_epochs is None:
            raise UsageError(
                f"hook {hook.name} runs every {in_epochs[0].text}, but an iterator is all one epoch, "
                f"so it would not run during training; {remedy}"
            )


def parts_of_losses(step: Step, data: Data, batch_size: int) -> list[str]:
    """The further numbers that the losses return, as the first batch shows them."""
    if not data.is_repeatable:
        return []
    names: list[str] = []
    with fork_rng(), evaluating(step.network), step.precision.autocast():
        batch = next(data.batches(batch_size))
        for update in step.updates:
            with update.objective.observing():
                names += update.objective.observe(step.network, batch.inputs, batch.targets).parts
    return names
