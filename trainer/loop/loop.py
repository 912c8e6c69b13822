"""The training loop."""

from time import perf_counter

from trainer.loop.engines import Engines
from trainer.loop.parts import Parts
from trainer.scheduling.scheduler import Scheduler


def train(parts: Parts, engines: Engines, hooks: Scheduler, steps: float, epochs: float) -> None:
    """Trains until `steps` or `epochs` are finished in total, or a hook stops the run."""
    run, feed = parts.run, parts.feed
    epoch_is_open = False
    hooks.begin("resume" if run.has_started else "start")
    while run.step < steps and run.epoch < epochs and not hooks.is_stopping:
        if hooks.is_paused:
            hooks.wait_while_paused()
            continue
        began = perf_counter()
        if not epoch_is_open:
            engines.begin_epoch()
        # As many steps as pass before a hook is due; one, with a probe, if a hook looks inside it.
        count, probe = hooks.plan(int(min(feed.ready, steps - run.step)), feed.left)
        hooks_have_run, hooks.has_run = hooks.has_run, False
        engines.train(count, probe, recheck=hooks_have_run)
        epoch_is_open = feed.left > 0
        if not epoch_is_open:
            engines.end_epoch()
        elif run.step >= hooks.next_step or probe:
            engines.settle()
        run.train_seconds += perf_counter() - began
        hooks.moment(epoch_ended=not epoch_is_open)
        if probe:
            parts.values.forget()
    engines.settle()
    if run.stop_reason is None:
        run.stop_reason = "finished"
    hooks.end()
