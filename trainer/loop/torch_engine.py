"""Steps made of torch's own forward, backward and update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batches import Batch
from trainer.loop.diagnosis import non_finite_loss
from trainer.loop.parts import Parts
from trainer.networks.activations import capturing
from trainer.networks.objective import Objective
from trainer.scheduling.scheduler import Probe

CALL_SECONDS = 0.05
_MOST_UNSETTLED = 4096
_NOTHING = nullcontext()


class _Forward(nn.Module):
    """Network and loss as one module, for the wrappers that compile it or share it out."""

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network, self._objective = network, objective

    def forward(self, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        return self._objective(self.network, inputs, targets)


class TorchEngine:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._unsettled: list[Tensor] = []  # losses still on an accelerator
        self._learning: list[bool] = []
        self._shared: Any = None
        self._forward: Callable[..., tuple[Any, Tensor]] = _Forward(parts.network, parts.objective).forward
        self._is_wrapped = False

    def _wrap(self) -> None:
        parts = self._parts
        learning = [parameter.requires_grad for parameter in parts.network.parameters()]
        if self._is_wrapped and learning == self._learning:
            return
        self._shared, self._learning, self._is_wrapped = None, learning, True
        self._forward = _Forward(parts.network, parts.objective)
        if parts.shares_gradients:
            self._forward = self._shared = parts.workers.data_parallel(self._forward, parts.find_unused)
        if parts.compile:
            self._forward = torch.compile(self._forward)

    def train(self, steps: int, probe: Probe | None) -> None:
        parts = self._parts
        if parts.shares_gradients or (parts.compile and not self._is_wrapped):
            self._wrap()
        optimizer, deadline = parts.rates.optimizer, perf_counter() + CALL_SECONDS
        grouped = [p for group in optimizer.param_groups for p in group["params"]]
        parameters = list(dict.fromkeys([*grouped, *parts.network.parameters()]))
        parts.values.fetch = None
        with parts.workers.in_touch():
            for _ in range(steps):
                self._step(parameters, probe)
                if perf_counter() > deadline:
                    break
        if len(self._unsettled) > _MOST_UNSETTLED:
            self.settle()

    def _step(self, parameters: list[Tensor], probe: Probe | None) -> None:
        parts, run = self._parts, self._parts.run
        batches, samples = parts.feed.take()
        own_samples = sum(batch.rows for batch in batches)
        shares = self._shares(batches, samples)
        if run.position == len(run.losses):
            run.reserve(run.position + 1)
        loss = self._gradients(parameters, batches, shares, probe)
        if parts.shares_gradients and own_samples:  # so that the workers' mean by sample is the step's loss
            loss = loss * (samples / (parts.workers.count * own_samples))
        if loss.is_cpu:
            run.losses[run.position] = value = loss.item()
            if not math.isfinite(value) and own_samples:
                raise non_finite_loss(parts, run.step + 1, value, batches)
        else:
            self._unsettled.append(loss)
        if probe:
            if probe.keeps_gradients or "gradients" in probe.phases:
                parts.values.publish_gradients(parts.gradients())
            probe.fire("gradients")
            if probe.keeps_gradients and (parts.rates.clip_norm or parts.rates.clip_value):
                parts.values.publish_gradients({k: g.clone() for k, g in parts.gradients().items()})
        first = [loss]

        def closure() -> Any:  # only an optimizer such as LBFGS calls it twice
            value = first.pop() if first else self._gradients(parameters, batches, shares, None)
            parts.clip()
            return value

        if own_samples or parts.shares_gradients:
            parts.rates.optimizer.step(closure)
        run.sizes[run.position] = own_samples
        run.count(1, samples, own_samples)
        if parts.rates.factor:
            parts.rates.move_to(run.step)

    def _shares(self, batches: list[Batch], samples: int) -> list[Any] | None:
        """The factor on each micro-batch's loss that gives the large batch's gradient."""
        parts = self._parts
        if len(batches) == 1 and batches[0].rows and not parts.shares_gradients:
            return None
        workers = parts.workers.count if parts.shares_gradients else 1  # their gradients are averaged
        if parts.objective.is_summed:
            return [workers * bool(batch.rows) for batch in batches]
        weights = [parts.objective.weight(batch) for batch in batches]
        total = sum(weights)
        if parts.shares_gradients and parts.objective.counts_rows:
            total = samples
        elif parts.shares_gradients:
            total = parts.workers.add_up(torch.as_tensor(total, dtype=torch.float64).clone())
        return [workers * weight / total if batch.rows else 0 for weight, batch in zip(weights, batches, strict=True)]

    def _gradients(self, parameters: list[Tensor], batches: list[Batch], shares: Any, probe: Probe | None) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        if shares is None:
            return self._backward(batches[0], None, probe)
        losses = []
        for batch, share in zip(batches, shares, strict=True):
            with self._shared.no_sync() if self._shared and batch is not batches[-1] else _NOTHING:
                losses.append(self._backward(batch, share, probe if batch.rows else None))
        return torch.stack(losses).sum()

    def _backward(self, batch: Batch, share: Any, probe: Probe | None) -> Tensor:
        parts = self._parts
        values = parts.values.batch = {"inputs": batch.inputs, "targets": batch.targets}
        if probe is None and parts.precision == "float32":
            values["outputs"], loss = self._forward(batch.inputs, batch.targets)
        else:
            loss = self._probed_forward(batch, probe)
        values["loss"] = loss.detach()
        if share is not None:
            # With every target ignored, the mean is NaN but the gradient is zero.
            loss = torch.where(torch.as_tensor(share != 0), loss, 0) * share
        if loss.requires_grad:  # not so when a hook has frozen everything
            loss.backward()
        if isinstance(values["outputs"], Tensor):
            values["outputs"] = values["outputs"].detach()
        return values["loss"] if share is None else loss.detach()

    def _probed_forward(self, batch: Batch, probe: Probe | None) -> Tensor:
        parts, values = self._parts, self._parts.values.batch
        if probe:
            probe.fire("batch")
            batch.inputs, batch.targets = values["inputs"], values["targets"]
        patterns = probe.activations if probe else ()
        with parts.autocast(), capturing(parts.network, patterns) as activations:
            outputs, loss = self._forward(batch.inputs, batch.targets)
        values |= {"outputs": outputs, "loss": loss}
        if probe and "loss" in probe.phases:
            parts.values.publish_activations(activations)
            probe.fire("loss")
            is_stale = values["outputs"] is not outputs or values["targets"] is not batch.targets
            if is_stale and values["loss"] is loss:
                with parts.autocast():
                    values["loss"] = parts.objective.of_outputs(values["outputs"], values["targets"])
        parts.values.publish_activations({name: v.detach() for name, v in activations.items()})
        return values["loss"]  # type: ignore[no-any-return]

    def settle(self) -> None:
        if not self._unsettled:
            return
        run, losses = self._parts.run, torch.stack(self._unsettled).float().cpu()
        self._unsettled.clear()
        run.losses[run.position - len(losses) : run.position] = losses.numpy()
        if len(bad := (~losses.isfinite()).nonzero()):
            first = int(bad[0])
            step = run.step - len(losses) + first + 1
            raise non_finite_loss(self._parts, step, float(losses[first]), None)
