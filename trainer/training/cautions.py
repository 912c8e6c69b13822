"""What does just as the user's code says, but is seldom meant. Each is said once, before step 1."""

import math
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from trainer.core.names import listed
from trainer.networks.graph import specs_of
from trainer.networks.mismatches import MAX_LAYERS
from trainer.registry.patterns import overlap
from trainer.scheduling.intervals import Interval
from trainer.scheduling.options import option
from trainer.scheduling.scheduled import ScheduledHook


def learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _learning_in_evaluation_mode(module: nn.Module, path: str) -> Iterator[str]:
    if not module.training and any(
        p.requires_grad for m in module.modules() if not m.training for p in m.parameters(False)
    ):
        yield path
    else:
        for name, child in module.named_children():
            yield from _learning_in_evaluation_mode(child, f"{path}.{name}")


def about_network(network: nn.Module, is_saved: bool) -> Iterator[str]:
    if idle := list(_learning_in_evaluation_mode(network, "layers")):
        yield (
            f"{listed(idle, 4)} learns in evaluation mode, so its dropout and batch statistics are off; "
            "call train() on it, unless that is meant"
        )
    moving = [
        f"layers.{name}"
        for name, module in network.named_modules()
        if isinstance(module, _NormBase) and module.training and module.track_running_stats and module.momentum != 0
        if module.affine and not learns(module)
    ]
    if moving:
        yield (
            f"{listed(moving, 4)} needs no gradients but is in training mode, so its running statistics will move, "
            "as in any torch loop; to hold them, list it in frozen"
        )
    if is_saved and (count := len(specs_of(network) or ())) > MAX_LAYERS:
        yield (
            f"the network has {count:,} layers and a model may list {MAX_LAYERS:,}, so loading it will need "
            "its config (--config), or in Python network=..."
        )


def _can_be_due(hook: ScheduledHook, steps: float, per_epoch: int | None, epochs: float) -> bool:
    """`steps` and `epochs` are the most that the run can finish."""
    options = hook.options

    def in_unit(length: Interval | None, unit: str, unknown: float) -> float:
        if length is None or length.unit == "seconds" or (length.unit != unit and not per_epoch):
            return unknown
        return length.size if length.unit == unit else length.size * (per_epoch or 1) ** (1 if unit == "steps" else -1)

    def fits(size: float, unit: str) -> bool:
        first = max(1, math.ceil(in_unit(options.after, unit, 0) / size - 1e-9)) * size if size else 0
        last = min(steps if unit == "steps" else epochs, in_unit(options.until, unit, math.inf))
        return max(first, in_unit(options.after, unit, 0) - 1e-9) <= last + 1e-9

    counted = [each for each in options.every if each.unit in ("steps", "epochs")]
    is_any_time = len(counted) < len(options.every) or not options.every
    return any(fits(each.size, each.unit) for each in counted) or (is_any_time and fits(0, "steps"))


def about_hooks(hooks: Iterable[ScheduledHook], steps: float, epochs: float, per_epoch: int | None) -> Iterator[str]:
    enabled = [hook for hook in hooks if hook.options.enabled and hook.is_set_up]
    is_endless = per_epoch is None and epochs == math.inf  # for all that is known
    epochs = min(epochs, steps / per_epoch if per_epoch else 0 if is_endless else steps)
    for hook in enabled:
        options, runs_at_end = hook.options, "stop" in hook.options.always
        if options.times == 0 or _can_be_due(hook, steps, per_epoch, epochs):
            continue
        read = (p for other in enabled if other is not hook for p in other.options.reads if p != "scores.**")
        is_default = runs_at_end and option(hook.hook, "every") is None and not (options.after or options.until)
        if is_default and not is_endless and not any(overlap(p, own) for p in read for own in options.writes):
            continue
        schedule = [f"every = {', '.join(each.text for each in options.every)}"] * bool(options.every)
        schedule += [f"{name} = {limit.text}" for name in ("after", "until") if (limit := getattr(options, name))]
        length = f"{steps:,.0f} steps" if steps < math.inf else f"{epochs:,.0f} epochs"
        length += f", at {per_epoch:,} to an epoch" if per_epoch else ", unless its data ends" * is_endless
        outcome = "runs only at the end of" if runs_at_end else "is never due in"
        yield f"hook {hook.name} ({'; '.join(schedule)}) {outcome} this run of {length}; schedule it in fewer steps"
