"""The training loop."""

from time import perf_counter

from trainer.data.batching.batchers import Batcher
from trainer.engines.stepper import Stepper
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.state import Counters
from trainer.scheduling.step_hooks import StepHooks


def train(
    stepper: Stepper, scheduler: Scheduler, batcher: Batcher, counters: Counters, steps: float, epochs: float
) -> None:
    """Trains until `steps` or `epochs` are finished in total, or a hook stops the run."""
    epoch_is_open = False
    step_hooks: StepHooks | None = None
    scheduler.begin()
    while counters.step < steps and counters.epoch < epochs and not scheduler.is_stopping:
        if scheduler.is_paused:
            scheduler.wait_while_paused()
            continue
        if not epoch_is_open and scheduler.announce_epoch():
            continue  # A hook may have stopped or paused the run.
        began = perf_counter()
        if not epoch_is_open:
            stepper.begin_epoch()
        if counters.drops and batcher.fetch():
            stepper.drop_batches()
            step_hooks = None
        elif batcher.fetch():  # A stream may turn out to have no more batches.
            if step_hooks:
                stepper.clear_step_values()
            # As many steps as pass before a hook is due; one, if a hook looks inside it.
            count, step_hooks = scheduler.plan(
                int(min(batcher.ready, steps - counters.step)), batcher.left, batcher.may_end_early
            )
            hooks_have_run, scheduler.has_run = scheduler.has_run, False
            stepper.train(count, step_hooks, hooks_have_run)
        epoch_is_open = not batcher.has_ended()
        if not epoch_is_open:
            stepper.end_epoch()
        elif counters.step >= scheduler.next_step or step_hooks:
            may_run_ahead = stepper.has_pending_losses and scheduler.due_hooks_need_only_weights()
            if not may_run_ahead:
                stepper.synchronise()
        counters.train_seconds += perf_counter() - began
        scheduler.run_due_hooks(epoch_ended=not epoch_is_open)
    stepper.clear_step_values()
    stepper.synchronise()
