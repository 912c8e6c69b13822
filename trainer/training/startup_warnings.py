"""Warnings about what is valid but seldom meant. Each is logged once, before step 1."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from trainer.core.modules import own_parameters
from trainer.core.names import listed
from trainer.networks.graph import specs_of
from trainer.networks.weight_compatibility import MAX_LAYERS
from trainer.registry.patterns import overlap
from trainer.scheduling.intervals import Interval
from trainer.scheduling.options import option
from trainer.scheduling.scheduled_hook import ScheduledHook

_TOLERANCE = 1e-9  # for lengths that have been converted between steps and epochs


def has_trainable_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def network_warnings(network: nn.Module, optimized: Container[Tensor], is_saved: bool) -> Iterator[str]:
    """Yields warnings about layers in the wrong mode, and about what a model file cannot hold."""
    if in_evaluation_mode := list(_trainable_in_evaluation_mode(network, "layers", optimized)):
        yield (
            f"{listed(in_evaluation_mode, 4)} learns in evaluation mode, so its dropout and batch statistics are off; "
            "call train() on it, unless that is meant"
        )
    if norms := [f"layers.{name}" for name, module in network.named_modules() if _is_half_frozen_norm(module)]:
        yield (
            f"{listed(norms, 4)} needs no gradients but is in training mode, so its running statistics will move, "
            "as in any torch loop; to hold them, list it in frozen"
        )
    if is_saved and (loose := list(_learnt_attributes(network))):
        yield (
            f"{listed(loose, 4)} needs gradients but is no parameter, so checkpoints will hold it and the model file "
            "will not; make it an nn.Parameter"
        )
    if is_saved and (count := len(specs_of(network) or ())) > MAX_LAYERS:
        yield (
            f"the network has {count:,} layers and a model may list {MAX_LAYERS:,}, so loading it will need "
            "its config (--config), or in Python network=..."
        )


def _learnt_attributes(network: nn.Module) -> Iterator[str]:
    """Yields the paths of the plain tensors that can learn, which a `state_dict` leaves out."""
    for path, module in network.named_modules(prefix="layers"):
        for name, value in vars(module).items():
            if type(value) is Tensor and value.requires_grad and value.is_leaf:
                yield f"{path}.{name}"


def _trainable_in_evaluation_mode(module: nn.Module, path: str, optimized: Container[Tensor]) -> Iterator[str]:
    """Yields the paths of the outermost modules that are in evaluation mode and have trainable parameters in it."""
    if not module.training:
        parts = [each for each in module.modules() if not each.training]
        if any(each.requires_grad and each in optimized for part in parts for each in own_parameters(part)):
            yield path
            return
    for name, child in module.named_children():
        yield from _trainable_in_evaluation_mode(child, f"{path}.{name}", optimized)


def _is_half_frozen_norm(module: nn.Module) -> bool:
    """Returns whether a module is a norm whose parameters are frozen while its running statistics still change."""
    if not isinstance(module, _NormBase):
        return False
    updates_statistics = module.training and module.track_running_stats and module.momentum != 0
    return updates_statistics and module.affine and not has_trainable_parameters(module)


def hook_warnings(
    hooks: Iterable[ScheduledHook], steps: float, epochs: float, steps_per_epoch: int | None
) -> Iterator[str]:
    """Yields a warning for each hook that is never due in a run of this length, or only at its end."""
    enabled = [hook for hook in hooks if hook.options.enabled and hook.is_set_up]
    may_be_endless = steps_per_epoch is None and epochs == math.inf  # The data may be one epoch without an end.
    if steps_per_epoch:
        epochs = min(epochs, steps / steps_per_epoch)
    elif may_be_endless:
        epochs = 0
    else:
        epochs = min(epochs, steps)

    if may_be_endless and steps == math.inf:
        return
    length = f"{steps:,.0f} steps" if steps < math.inf else f"{epochs:,.0f} epochs"
    if steps_per_epoch:
        length += f", at {steps_per_epoch:,} to an epoch"
    elif may_be_endless:
        length += ", unless its data ends"

    for hook in enabled:
        options = hook.options
        if options.times == 0 or _can_be_due(hook, steps, epochs, steps_per_epoch):
            continue
        runs_at_end = "stop" in options.always
        has_default_schedule = option(hook.hook, "every") is None and not (options.after or options.until)
        if runs_at_end and has_default_schedule and not may_be_endless and not _is_read_by_others(hook, enabled):
            continue
        outcome = "runs only at the end of" if runs_at_end else "is never due in"
        yield f"hook {hook.name} ({_schedule_text(hook)}) {outcome} this run of {length}; schedule it in fewer steps"


def _is_read_by_others(hook: ScheduledHook, hooks: Sequence[ScheduledHook]) -> bool:
    """Returns whether another hook needs what `hook` writes. One that reads all scores takes whichever there are."""
    reads = [key for other in hooks if other is not hook for key in other.options.reads if key != "scores.**"]
    return any(overlap(read, written) for read in reads for written in hook.options.writes)


def _schedule_text(hook: ScheduledHook) -> str:
    options = hook.options
    parts = []
    if options.every:
        parts.append(f"every = {', '.join(each.text for each in options.every)}")
    if options.after:
        parts.append(f"after = {options.after.text}")
    if options.until:
        parts.append(f"until = {options.until.text}")
    return "; ".join(parts)


def _can_be_due(hook: ScheduledHook, steps: float, epochs: float, steps_per_epoch: int | None) -> bool:
    """Returns whether a hook can be due in a run that finishes at most `steps` and `epochs`."""
    options = hook.options

    def converted(length: Interval | None, unit: str, default: float) -> float:
        if length is None or length.unit == "seconds":
            return default
        if length.unit == unit:
            return length.size
        if not steps_per_epoch:
            return default
        return length.size * steps_per_epoch if unit == "steps" else length.size / steps_per_epoch

    def has_multiple_in_window(size: float, unit: str) -> bool:
        """Returns whether a multiple of `size` lies between `after` and `until`. A size of 0 stands for any time."""
        after = converted(options.after, unit, default=0)
        until = converted(options.until, unit, default=math.inf)
        first = max(1, math.ceil(after / size - _TOLERANCE)) * size if size else 0
        last = min(steps if unit == "steps" else epochs, until)
        return max(first, after - _TOLERANCE) <= last + _TOLERANCE

    counted = [each for each in options.every if each.unit in ("steps", "epochs")]
    if any(has_multiple_in_window(each.size, each.unit) for each in counted):
        return True
    may_be_due_at_any_step = len(counted) < len(options.every) or not options.every
    return may_be_due_at_any_step and has_multiple_in_window(0, "steps")
