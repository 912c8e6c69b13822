"""Chooses the engine, and chooses again when a hook has changed what it depends on."""

import numpy as np
import torch
from loguru import logger

from trainer.errors import UsageError
from trainer.loop.native_engine import HandOver, NativeEngine
from trainer.loop.optimizers import create_state
from trainer.loop.parts import Parts
from trainer.loop.torch_engine import TorchEngine
from trainer.native.chains import UnsupportedError
from trainer.scheduling.scheduler import Probe


class Engines:
    def __init__(self, parts: Parts, wanted: str, obstacle: str | None) -> None:
        """`obstacle` is a reason against the native engine that the caller knows of."""
        self._parts, self._wanted = parts, wanted
        self._native: NativeEngine | None = None
        self._torch = TorchEngine(parts)
        self.reason = "it runs this network, loss and optimizer"
        create_state(parts.rates.optimizer)
        try:
            if obstacle or wanted == "torch":
                raise UnsupportedError(obstacle if wanted != "torch" else "it was asked for")
            self._native = NativeEngine(parts)
            parts.run.engine = "native"
        except UnsupportedError as why:
            self._give_up(why)

    def _give_up(self, why: UnsupportedError) -> None:
        if self._wanted == "native":
            raise UsageError(f'engine = "native" cannot run this: {why}; use "auto"') from None
        self._native, self.reason, self._parts.run.engine = None, str(why), "torch"

    def train(self, steps: int, probe: Probe | None, recheck: bool) -> None:
        """Makes at least one of `steps`, and returns within about 50 ms or one step."""
        if self._native:
            try:
                if probe and "loss" in probe.phases:
                    raise UnsupportedError("a hook runs in the loss phase")
                if recheck:
                    self._native.refresh()
                return self._native.train(steps, probe)
            except UnsupportedError as why:
                self._give_up(why)
                self._parts.run.fell_back = str(why)
                logger.info(f"step {self._parts.run.step + 1}: moving to the torch engine: {why}")
                if isinstance(why, HandOver) and probe:
                    probe.phases.discard("batch")
                    self._parts.feed.substitute = why.batch
        self._torch.train(steps, probe)

    def settle(self) -> None:
        """Waits for the device, so that hooks see the losses of all the steps made."""
        self._torch.settle()

    def begin_epoch(self) -> None:
        run, feed = self._parts.run, self._parts.feed
        run.begin_epoch()
        feed.begin(run.epoch, run.offset)
        run.reserve(feed.ready)
        if self._native:
            self._native.begin_epoch()

    def end_epoch(self) -> None:
        run, workers = self._parts.run, self._parts.workers
        self.settle()
        if workers.count > 1:  # the epoch's losses become those of all the workers' samples
            sizes = run.sizes[: run.position].astype(np.float64)
            sums = torch.from_numpy(np.stack([run.losses[: run.position] * sizes, sizes]))
            workers.add_up(sums)
            run.losses = (sums[0] / sums[1].clamp(min=1)).float().numpy()
            run.sizes = sums[1].long().numpy()
        run.end_epoch()
