"""The training loop."""

from time import perf_counter

from trainer.data.batching.batchers import Batcher
from trainer.engines.stepper import Stepper
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import Counters
from trainer.scheduling.step_hooks import StepHooks


def train(stepper: Stepper, hooks: Scheduler, batches: Batcher, done: Counters, steps: float, epochs: float) -> None:
    """Trains until `steps` or `epochs` are finished in total, or a hook stops the run."""
    epoch_is_open = False
    inside: StepHooks | None = None
    hooks.begin()
    while done.step < steps and done.epoch < epochs and not hooks.is_stopping:
        if hooks.is_paused:
            hooks.wait_while_paused()
            continue
        began = perf_counter()
        if not epoch_is_open:
            stepper.begin_epoch()
        if batches.fetch():  # A stream may turn out to have no more batches.
            if inside:
                stepper.clear_step_values()
            # As many steps as pass before a hook is due; one, if a hook looks inside it.
            count, inside = hooks.plan(int(min(batches.ready, steps - done.step)), batches.left, batches.may_end_early)
            hooks_have_run, hooks.has_run = hooks.has_run, False
            stepper.train(count, inside, hooks_have_run)
        epoch_is_open = not batches.has_ended()
        if not epoch_is_open:
            stepper.end_epoch()
        elif (done.step >= hooks.next_step or inside) and not (
            stepper.has_pending_losses and hooks.due_hooks_need_only_weights()
        ):
            stepper.synchronise()
        done.train_seconds += perf_counter() - began
        hooks.run_due_hooks(epoch_ended=not epoch_is_open)
    stepper.clear_step_values()
    stepper.synchronise()
