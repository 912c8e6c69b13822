"""Says in words when a hook will next be due. The scheduler does not depend on it."""

import math
from time import monotonic

from trainer.core.names import listed
from trainer.scheduling.intervals import Interval
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Counters

_EVENTS = {
    "epoch start": "the start of an epoch",
    "pause": "a pause",
    "idle": "a pause",
    "continue": "the end of a pause",
    "resume": "a resume",
}


def describe_next_turn(scheduled: ScheduledHook, now: Counters) -> str:
    """Returns a text such as "step 500 or a pause". A hook's condition, if it has one, is only tested then."""
    options = scheduled.options
    turns = _turns(scheduled, now) if scheduled.trigger.may_fire_after(now) else []
    if not turns and options.enabled and {"stop", "finish"} & (options.events | options.always):
        turns = ["the end of the run"]
    if not turns:
        return "not again"
    text = " or ".join(dict.fromkeys(turns))
    return f"{text}, if its condition holds" if scheduled.trigger.condition else text


def _turns(scheduled: ScheduledHook, now: Counters) -> list[str]:
    options = scheduled.options
    trigger = scheduled.trigger
    after = options.after
    progress = {"steps": now.step, "epochs": now.epochs, "seconds": now.train_seconds}
    is_early = after is not None and progress[after.unit] < after.size
    turns = []
    loose = []  # These have no place in advance, and come only once `after` has passed.
    for unit, text, done, total, find_next in (
        ("steps", "step {:,}", now.step, now.total_steps, trigger.next_step),
        ("epochs", "the end of epoch {:,}", now.epoch, now.total_epochs, trigger.next_epoch),
    ):
        first = _position_in(unit, after, now) if is_early else 0
        last = _position_in(unit, options.until, now)
        turn = find_next(max(done, math.ceil(first or 0) - 1))
        if math.isinf(turn) or turn > (total or math.inf) or (last is not None and turn > last):
            continue
        if first is None:
            loose.append(f"its first turn in {unit}")
        else:
            turns.append(text.format(turn))
    if trigger.deadlines:
        seconds = max(0, math.ceil(min(trigger.deadlines.values()) - monotonic()))
        loose.append("its first turn by the clock" if is_early else f"in {seconds:,} s")
    if options.follows_writes and options.watched and not turns and not loose:
        loose.append(f"when {listed(options.watched, 2)} is written")
    loose += [text for event, text in _EVENTS.items() if event in options.events]
    return turns + [f"{text} after {after.text}" if after and is_early else text for text in loose]


def _position_in(unit: str, limit: Interval | None, now: Counters) -> float | None:
    """Returns the step or the epoch at which the run reaches `limit`, or None if that cannot be known."""
    if limit is None or limit.unit == unit:
        return limit.size if limit else None
    if limit.unit == "seconds" or not now.steps_per_epoch:
        return None
    epoch_start = now.step - now.epoch_steps * now.mid_epoch
    if unit == "steps":
        return epoch_start + (limit.size - now.epoch) * now.steps_per_epoch
    return now.epoch + (limit.size - epoch_start) / now.steps_per_epoch
