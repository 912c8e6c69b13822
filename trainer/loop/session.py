"""A run between construction and the loop: its registry, its checks, and each call of `fit`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import nn

from trainer.data.feed import RowFeed
from trainer.data.prepare import Prepared
from trainer.data.sets import Data
from trainer.distributed.scheduler import SharedScheduler
from trainer.errors import UsageError
from trainer.loop.engines import Engines
from trainer.loop.evaluation import Evaluator, dry_run
from trainer.loop.loop import train
from trainer.loop.parts import Parts
from trainer.loop.resumption import Resumption
from trainer.loop.schedules import Schedule
from trainer.loop.state import INTERRUPTED
from trainer.randomness import derived, get_state, private_randomness, set_state
from trainer.registry.nodes import Entry
from trainer.registry.tree import OPEN, Registry
from trainer.registry.views import ModuleView, Settings
from trainer.scheduling.roster import Roster
from trainer.scheduling.scheduler import Scheduler
from trainer.storage.checkpoints import newest_checkpoint
from trainer.storage.folders import claimed
from trainer.storage.headers import MODEL


class Session:
    def __init__(
        self, parts: Parts, prepared: Prepared, engine: str, schedule: Schedule | None, threads: int | None
    ) -> None:
        self.parts, self.sets, self._engine = parts, prepared.sets, engine
        self._schedule, self._threads = schedule, threads
        self._random: dict[str, Any] | None = None  # where the last fit left the generators
        self.roster = Roster(parts.seed, parts.workers.rank)
        self._hook_seconds: dict[str, Entry] = {}
        self.registry = self._registry(prepared)
        self.resumption = Resumption(parts, self.registry, self.roster, {})

    def _registry(self, prepared: Prepared) -> Registry:
        parts, fixed = self.parts, Entry.constant
        steps = {name: _Fitted(step) for name, step in prepared.pipeline.named().items()}
        tree: dict[str, Any] = {
            **parts.run.entries(),
            "layers": ModuleView(parts.network),
            "network": {"self": fixed(parts.network)},
            "optimizer": parts.rates.entries(),
            "loss": {name: fixed(getattr(parts.objective, name)) for name in ("link", "class_axis")},
            "data": {name: _data_entries(data) for name, data in prepared.sets.items()},
            "preprocess": {"self": fixed(prepared.pipeline), **steps},
            **parts.values.entries(),
            "hooks": self.roster,
            "scores": {},
            "shared": {},
        }
        tree["loss"]["self"] = fixed(parts.objective.loss)
        tree["run"] |= {
            "seed": fixed(parts.seed),
            "batch_size": fixed(parts.feed.batch_size),
            "workers": fixed(parts.workers),
            "evaluate": fixed(Evaluator(parts, prepared.pipeline, self._engine != "torch")),
            "hook_seconds": self._hook_seconds,
        }
        return Registry(tree, open_under=OPEN)

    @contextmanager
    def threaded(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    @contextmanager
    def checked(self, steps: float, epochs: float, resume: bool = False) -> Iterator[tuple[Scheduler, Engines]]:
        """Everything up to step 1. On leaving, hooks are torn down and the host has its own back."""
        parts, run = self.parts, self.parts.run
        run.stop_reason = run.failure = run.exported = None
        run.phase, run.paused = "setup", False
        kind = SharedScheduler if parts.workers.count > 1 else Scheduler
        hooks = kind(self.roster, self.registry, run, parts.later_keys(), self.resumption.capture)
        self._hook_seconds |= {slot.name: Entry.attribute(slot, "seconds") for slot in self.roster}
        seed = derived(parts.seed, parts.workers.rank) if parts.workers.rank else parts.seed
        with ExitStack() as stack:
            stack.enter_context(self.threaded())
            stack.enter_context(private_randomness(seed))
            stack.enter_context(torch.enable_grad())
            stack.callback(parts.feed.close)
            if not parts.network.training:  # otherwise a layer left in evaluation mode stays so
                parts.network.train()
            if not any(slot.phase == "batch" for slot in self.roster):  # one may reshape the batch
                dry_run(parts, self.sets)
            self._check_last_batch()
            parts.workers.copy_from_first([] if run.has_started else parts.network.state_dict().values())
            self._measure(steps, epochs)
            stack.enter_context(hooks.set_up())
            try:
                if self._random:
                    set_state(self._random)
                self.resumption.note_configuration()
                if resume:
                    self._resume()
                    self._measure(steps, epochs)
                if run.step > steps or run.epochs > epochs:
                    past = f"the run is already at step {run.step:,} and epoch {run.epoch:,}, past the length given"
                    if resume:
                        raise UsageError(f"{past}; epochs and steps are totals, so raise them")
                    logger.warning(f"{past}; epochs and steps are totals, so nothing is trained")
                hooks.check()
                if run.folder:
                    self.resumption.check_saveable()
                yield hooks, Engines(parts, self._engine, self._obstacle())
            except BaseException as error:
                is_interrupt = isinstance(error, KeyboardInterrupt)
                run.failure = INTERRUPTED if is_interrupt else f"{type(error).__name__}: {error}"
                raise

    def _obstacle(self) -> str | None:
        in_loss = [slot.name for slot in self.roster if slot.phase == "loss" and slot.enabled]
        if in_loss:
            return f"hook {in_loss[0]} runs in the loss phase"
        return self.parts.run.fell_back if self._engine == "auto" else None

    def _check_last_batch(self) -> None:
        feed = self.parts.feed
        if not isinstance(feed, RowFeed) or feed.smallest_batch > 1 or len(feed.data.shape or (0, 0)) > 1:
            return
        if any(isinstance(m, nn.BatchNorm1d) and m.training for m in self.parts.network.modules()):
            raise UsageError(
                f"{feed.data.size} samples in batches of {feed.batch_size} leave a batch of one, "
                "which batch norm cannot train on; set drop_last = true, or change batch_size"
            )

    def _measure(self, steps: float, epochs: float) -> None:
        """Works out the run's length, which the schedule depends on."""
        run, feed = self.parts.run, self.parts.feed
        per_epoch, total = feed.steps_after(0), steps
        if per_epoch is not None and epochs < math.inf:
            rest = feed.steps_after(run.offset) if run.mid_epoch else per_epoch
            rest = per_epoch - run.position if rest is None else rest
            total = min(steps, max(run.step, run.step + rest + (epochs - run.epoch - 1) * per_epoch))
        run.total_steps = int(total) if total < math.inf else None
        run.total_epochs = int(epochs) if epochs < math.inf else None
        self.parts.rates.factor = self._schedule.bound(run.total_steps, per_epoch) if self._schedule else None
        self.parts.rates.move_to(run.step)

    def _resume(self) -> None:
        workers, folder = self.parts.workers, self.parts.run.folder
        assert folder is not None
        if snapshot := workers.broadcast(newest_checkpoint(folder) if workers.rank == 0 else None):
            self.resumption.restore(snapshot)
        elif workers.broadcast((folder / MODEL).exists()):
            raise UsageError(f"{folder} has a model but no checkpoint to resume from; train into a new folder")
        else:
            logger.info(f"there is no checkpoint in {folder}, so the run starts afresh")

    def fit(self, steps: float, epochs: float, resume: bool, out: Path | None) -> None:
        parts, run = self.parts, self.parts.run
        if resume and out is None:
            raise UsageError("resume needs the run's folder; give the Trainer out=")
        with ExitStack() as stack:
            if out is not None and parts.workers.rank == 0:
                stack.enter_context(claimed(out, resume or run.has_started, lambda: run.has_started))
            run.folder = out
            hooks, engines = stack.enter_context(self.checked(steps, epochs, resume))
            logger.info(f"{run.engine} engine: {engines.reason}")
            try:
                train(parts, engines, hooks, steps, epochs)
            finally:
                self._random = get_state()


class _Fitted(Settings):
    """A preprocessor's settings and what it has learnt, all read-only."""

    def _is_setting(self, name: str) -> bool:
        return name[:1] != "_" and name != "columns" and name in vars(self.owner)

    def _is_writable(self, name: str) -> bool:
        return False


def _data_entries(data: Data) -> dict[str, Entry]:
    names = ("size", "labels", "shape", "range")
    return {"self": Entry.constant(data), **{name: Entry.attribute(data, name) for name in names}}
