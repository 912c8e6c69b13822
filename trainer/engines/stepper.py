"""Makes steps. This is the one place that has their phases, whichever engine does the arithmetic."""

import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.modules import buffers_kept
from trainer.core.randomness import fork_rng
from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.distributed.workers import Workers
from trainer.engines.choice import EngineChoice
from trainer.engines.curve import Curve
from trainer.engines.engine import CALL_SECONDS
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.guard import Guard
from trainer.engines.scaling import LossScale
from trainer.engines.shares import Shares, weighed
from trainer.engines.step import Step, Update
from trainer.engines.values import StepValues
from trainer.native.finite import largest, stored
from trainer.native.tensors import UnsupportedError
from trainer.networks.objective import Objective
from trainer.networks.results import Result
from trainer.optim.stepping import reads_loss
from trainer.optim.thawing import Thawing
from trainer.scheduling.state import Counters
from trainer.scheduling.step_hooks import StepHooks


class Stepper:
    def __init__(
        self, step: Step, batcher: Batcher, choice: EngineChoice, hook_phases: Mapping[str, str], counters: Counters,
        losses: EpochLosses, values: StepValues, workers: Workers, thawing: Thawing, curve: Curve | None,
        scale: LossScale, guard: Guard,
    ) -> None:  # fmt: skip
        self._step, self._batcher, self._choice, self._scale = step, batcher, choice, scale
        self._counters, self._losses, self._values, self._workers = counters, losses, values, workers
        self._guard = guard
        self._replicas, self._optimizers, self._thawing = step.strategy.replicas, step.optimizers, thawing
        self._curve, self._owners = curve, {update.name: update.name for update in step.updates}  # of `train.<name>`
        self._outside: set[Tensor] = set()  # what the optimizers train beside the network, if gradients are shared
        if self._replicas.count > 1:
            self._outside = {p for each in step.optimizers for p in each.parameters()}.difference(
                step.network.parameters()
            )
        # Such a layer waits for the other workers in each forward pass, so all must make as many.
        is_in_step = workers.count > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in step.network.modules())
        self._least_batches = batcher.accumulate if is_in_step or step.strategy.is_sharded else 1
        self._untried = set(step.optimizers if workers.rank == 0 else ())
        thawing.adopt()
        self._engine = choice.choose(step, batcher, hook_phases)

    def announce(self) -> None:
        """Logs the engine, now or after the first step."""
        if self._engine.is_settled:
            logger.info(f"{self._choice.name} engine: {self._choice.reason}")

    def rehearse(self) -> None:
        """Settles the engine without a step, by a forward pass that leaves no trace in the buffers."""
        data = self._batcher.data
        if self._engine.is_settled or not data.is_repeatable:
            return
        with fork_rng(), buffers_kept(self._step.network), suppress(RuntimeError):  # a hook may have to fit the batch
            batch = next(data.batches(self._batcher.batch_size))
            for update in self._step.updates:
                with update.objective.observing():
                    self._engine.forward(update, batch, 0, ())
            try:
                self._engine.review()
            except UnsupportedError as why:
                self._engine = self._choice.fall_back(self._step, self._batcher, why)

    # What the loop calls.

    def begin_epoch(self) -> None:
        if not self._counters.mid_epoch:
            self._losses.close_epoch()
        self._counters.begin_epoch()
        self._batcher.begin(self._counters.epoch, self._counters.epoch_samples)
        self._engine.begin_epoch(self._losses.reserve(self._batcher.ready))

    def train(self, steps: int, hooks: StepHooks | None, hooks_have_run: bool) -> None:
        """Makes at least one of `steps`, and returns within about 50 ms or one step."""
        done = 0
        try:
            if hooks and (missing := hooks.phases.difference(self._engine.phases)):
                raise UnsupportedError(f"a hook runs in the {min(missing)} phase")
            if hooks_have_run:
                self._thawing.adopt()
                self._engine.refresh()
            done = 0 if hooks else self._engine.run_fused(steps, self._counters.step)
        except UnsupportedError as why:
            self._fall_back(why)
        if done:
            self._counters.has_learnt = True
            samples, own_samples = self._batcher.skip(done)
            self._values.batch, self._values.recall = {}, self._engine.recall
            self._losses.record_fused(done, own_samples, self._batcher.batch_size)
            return self._count(done, samples, own_samples)
        self._values.recall, deadline = None, perf_counter() + CALL_SECONDS
        with self._workers.in_touch():
            for _ in range(steps):
                self._one_step(hooks)
                if perf_counter() > deadline:
                    break
        return None

    @property
    def is_ahead(self) -> bool:
        """Of an accelerator, which has yet to give the latest losses."""
        return self._losses.is_behind

    def synchronise(self) -> None:
        self._losses.synchronise()
        if self._curve:
            self._curve.write()

    def end_epoch(self) -> None:
        self.synchronise()
        self._losses.pool(self._workers)
        self._counters.end_epoch()

    def forget(self) -> None:
        """Drops the gradients and activations that were kept for hooks."""
        self._values.forget()

    # One step, from the outside in.

    def _one_step(self, hooks: StepHooks | None) -> None:
        batches, samples = self._batcher.take()
        if len(batches) < self._least_batches:
            batches = batches + [Batch(batches[0].inputs, batches[0].targets, 0)] * (self._least_batches - len(batches))
        own_samples = sum(batch.rows for batch in batches)
        updates, number = self._step.updates, self._counters.step + 1
        if len(updates) == 1:
            loss = self._update(updates[0].at(number), batches, samples, own_samples, hooks)
        else:
            for update in (due for each in updates if (due := each.at(number)).optimizers):
                self._update(update, batches, samples, own_samples, hooks)
                hooks = hooks and hooks.after_batch()
            loss = sum((self._losses.parts.get(update.name, 0.0) for update in updates), 0.0)
        self._losses.record(loss, own_samples)
        self._count(1, samples, own_samples)
        self._review()
        if self._losses.is_far_behind:
            self.synchronise()

    def _review(self) -> None:
        was_settled = self._engine.is_settled
        try:
            self._engine.review()
        except UnsupportedError as why:
            self._fall_back(why, says_so=was_settled)
        if not was_settled:
            self.announce()

    def _update(self, update: Update, batches: list[Batch], samples: int, own: int, hooks: StepHooks | None) -> Any:
        """Returns the loss: a number, or a tensor if reading it would wait for an accelerator."""
        replicas, self._values.loss_name = self._replicas.count, update.name or None
        is_one = len(batches) == 1 and own and replicas == 1
        shares = (
            None if is_one else Shares(update.objective, batches, samples, self._replicas, self._step.precision.device)
        )
        loss, parts = self._gradients(update, batches, shares, hooks)
        pooled = self._pooled(update, loss)
        if replicas > 1 and own:  # so that the workers' mean by sample is the step's loss
            loss = loss * (samples / (replicas * own))
        value = loss.item() if loss.is_cpu else loss
        if isinstance(value, float):
            self._guard.check_loss(update, value if own else 0, batches)
        if parts or update.name:
            self._publish(update, value, parts)
        if self._scale.is_used and self._overflowed(update, hooks):
            return value
        if hooks:
            self._gradients_phase(update, hooks)
        if not (own or replicas > 1):
            return value
        if not self._counters.has_learnt:
            self._counters.has_learnt = bool(self._engine.gradients(update))
        if self._untried:
            self._check_reached(update)

        def recompute() -> Tensor:
            again, _ = self._gradients(update, batches, shares, hooks and hooks.after_batch())
            if self._scale.is_used:
                self._scale.unscale(self._engine.gradients(update))
            if hooks:
                self._gradients_phase(update, hooks)
            return self._pooled(update, again)

        if loss.is_cpu:
            self._guard.check_gradients(update, self._engine.gradients(update), batches, self._engine.show_gradients)
            self._engine.apply(update, pooled, recompute, None)
            return value
        skip, is_heeded = self._guard.verdict(update, loss, self._engine.gradients_by_parameter(update))
        if is_heeded or not skip:  # The second waits for the device.
            self._engine.apply(update, pooled, recompute, skip)
        self._publish(update, value := loss.masked_fill(skip, math.nan), {})  # the loss carries the news
        return value

    def _check_reached(self, update: Update) -> None:
        """At each optimizer's first step. It is no error, since a later batch may take another path."""
        for each in [each for each in update.optimizers if each in self._untried]:
            self._untried.remove(each)
            is_reached = self._engine.gradients(replace(update, optimizers=(each,)))
            if not is_reached and any(p.requires_grad for p in each.parameters()):
                whose = f"optimizers.{each.name}" if len(self._optimizers) > 1 else "the optimizer"
                logger.warning(
                    f"no parameter of {whose} got a gradient at step {self._counters.step + 1}, so none was changed; "
                    "look for a detach() or a no_grad() between them and the loss"
                )

    def _overflowed(self, update: Update, hooks: StepHooks | None) -> bool:
        """Unscales the gradients. They are every replica's by now, so all skip together."""
        self._scale.unscale(gradients := self._engine.gradients(update))
        is_bad = not largest(gradients, self._step.precision.device).isfinite().all()
        is_finite = not self._step.strategy.anywhere(is_bad)
        if not self._scale.skips(is_finite):
            return False
        for gradient in gradients:
            stored(gradient).zero_()
        if hooks and hooks.keeps_gradients:  # a hook that reads them after the update finds that none was made
            self._values.publish_gradients(self._named_gradients(update))
        return True

    def _pooled(self, update: Update, loss: Tensor) -> Tensor:
        """An optimizer that looks at the loss must see the same on every worker."""
        if self._replicas.count == 1 or not any(reads_loss(each.optimizer) for each in update.optimizers):
            return loss
        return self._replicas.add_up(loss.clone()) / self._replicas.count

    def _publish(self, update: Update, loss: Any, parts: dict[str, Any]) -> None:
        for name in parts:
            if (owner := self._owners.setdefault(name, update.name)) != update.name or name == update.name:
                raise UsageError(f"the losses {owner} and {update.name} would both publish train.{name}; rename it")
        self._losses.record_parts(parts | ({update.name: loss} if update.name else {}))

    def _gradients(
        self, update: Update, batches: list[Batch], shares: Shares | None, hooks: StepHooks | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns the loss and its parts."""
        self._engine.zero_grad()
        if shares is None:
            result = self._forward(update, batches[0], hooks)
            self._engine.backward(self._scale.scaled(result.loss))
            return self._values.batch["loss"], result.parts
        losses, parts, total = [], dict[str, Any](), 0
        for position, batch in enumerate(batches):
            with self._engine.accumulating() if position < len(batches) - 1 else nullcontext():
                self._engine.weigh(shares.planned[position])
                result = self._forward(update, batch, hooks if batch.rows else None)
                if len(batches) == 1 and shares.is_even and result.weight is None:  # the usual step of several workers
                    self._engine.backward(self._scale.scaled(result.loss))
                    self._share_gradients(update, hooks)
                    return self._values.batch["loss"], result.parts
                share = shares.of(position, result.weight)
                loss = weighed(result.loss, share)
                if self._replicas.count > 1 or not getattr(share, "is_cpu", True) or share != 0:
                    self._engine.backward(self._scale.scaled(loss))
            losses.append(loss.detach())
            total += share
            for name, value in result.parts.items():
                parts[name] = parts.get(name, 0) + weighed(torch.as_tensor(value), share)
        loss = torch.stack(losses).sum()
        self._share_gradients(update, hooks)
        if (correction := shares.correction()) is not None:
            for gradient in (loss, *self._engine.gradients(update)):
                gradient.mul_(correction)
        has_rows = any(batch.rows for batch in batches)
        return loss, {name: value / total for name, value in parts.items() if has_rows}

    def _share_gradients(self, update: Update, hooks: StepHooks | None) -> None:
        self._engine.end_backward(hooks is not None and hooks.see_gradients)
        if self._outside:
            self._step.strategy.average(
                [p for each in update.optimizers for p in each.parameters() if p in self._outside]
            )

    def _forward(self, update: Update, batch: Batch, hooks: StepHooks | None) -> Result:
        """One micro-batch: the `batch` phase, the forward pass and the `loss` phase."""
        values = self._values.batch = {"inputs": batch.inputs, "targets": batch.targets}
        if hooks:
            hooks.fire("batch")
            batch.inputs, batch.targets = values["inputs"], values["targets"]
        patterns = hooks.activations if hooks else ()
        try:
            result, activations = self._engine.forward(update, batch, self._counters.step, patterns)
        except UnsupportedError as why:
            self._fall_back(why)
            result, activations = self._engine.forward(update, batch, self._counters.step, patterns)
        values["outputs"] = result.outputs
        if hooks:
            result.loss = self._loss_phase(update.objective, result.loss, activations, hooks)
        values["loss"] = result.loss.detach()
        if isinstance(values["outputs"], Tensor):
            values["outputs"] = values["outputs"].detach()
        return result

    def _loss_phase(
        self, objective: Objective, loss: Tensor, activations: dict[str, Tensor], hooks: StepHooks
    ) -> Tensor:
        values = self._values.batch
        if "loss" in hooks.phases:
            outputs, targets, values["loss"] = values["outputs"], values["targets"], loss
            self._values.publish_activations(activations)
            hooks.fire("loss")
            if values["loss"] is not loss:
                loss = values["loss"]
            elif values["outputs"] is not outputs or values["targets"] is not targets:
                with self._step.precision.autocast():
                    loss = objective.of_outputs(values["outputs"], values["targets"]).loss
        if activations:
            self._values.publish_activations({name: each.detach() for name, each in activations.items()})
        return loss

    def _gradients_phase(self, update: Update, hooks: StepHooks) -> None:
        if not hooks.see_gradients:
            return
        self._engine.show_gradients()
        self._values.publish_gradients(self._named_gradients(update))
        hooks.fire("gradients")
        if hooks.keeps_gradients and any(each.clipping for each in update.optimizers):  # `grads.*` are unclipped
            self._values.publish_gradients({name: each.clone() for name, each in self._named_gradients(update).items()})

    def _named_gradients(self, update: Update) -> dict[str, Tensor]:
        """With several losses, a parameter's gradient is that of the loss which its optimizer follows."""
        own = {p for each in update.optimizers for p in each.parameters()} if len(self._step.updates) > 1 else None
        named = self._step.network.named_parameters(remove_duplicate=False)
        return {name: p.grad for name, p in named if p.grad is not None and (own is None or p in own)}

    def _count(self, steps: int, samples: int, own_samples: int) -> None:
        self._counters.count(steps, samples, own_samples)
        for optimizer in self._optimizers:
            if optimizer.factor:
                optimizer.move_to(self._counters.step)
        if self._curve and self._counters.step >= self._curve.due:
            self._curve.note()

    def _fall_back(self, why: UnsupportedError, says_so: bool = True) -> None:
        old, self._engine = self._engine, self._choice.fall_back(self._step, self._batcher, why)
        if says_so:
            logger.info(f"step {self._counters.step + 1}: moving to the torch engine: {why}")
        self._engine.refresh()
        self._engine.zero_grad()
        old.hand_over()
