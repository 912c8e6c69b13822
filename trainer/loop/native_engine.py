"""Whole steps in C++, on the same tensors that the torch engine would use."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.batches import Batch
from trainer.data.feed import RowFeed
from trainer.data.sets import Arrays
from trainer.errors import UsageError
from trainer.loop.diagnosis import non_finite_loss
from trainer.loop.optimizers import create_state, state_names
from trainer.loop.parts import Parts
from trainer.loop.torch_engine import CALL_SECONDS
from trainer.native import core, recipes
from trainer.native.chains import ChainPlan, UnsupportedError, array, watched_dicts
from trainer.networks.activations import layers_matching
from trainer.networks.losses import conformed_targets
from trainer.ops import check_labels
from trainer.scheduling.scheduler import Probe

_MOST_FACTORS = 8192
_address = Tensor.data_ptr
_bump_versions = torch.autograd.graph.increment_version


class NativeEngine:
    def __init__(self, parts: Parts) -> None:
        data, feed = parts.feed.data, parts.feed
        obstacles = {
            f"the device is {parts.device}": parts.device.type != "cpu",
            f"the precision is {parts.precision}": parts.precision != "float32",
            "compile is on": parts.compile,
            "gradients are accumulated": feed.accumulate > 1,
            "the training data is not one input and one target array in memory": not (
                isinstance(data, Arrays) and data.is_one_pair_in_memory
            ),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise UnsupportedError(reason)
        assert isinstance(data, Arrays) and isinstance(feed, RowFeed)
        self._parts, self._data, self._feed = parts, data, feed
        self._order: Tensor | None = None
        self._first = 0  # the position in the epoch at which `_order` starts
        self._last = self._epoch_rows = 0  # the latest step's place in `_order`, and its length
        self._capacity = min(feed.batch_size, data.size)
        self._gradients: dict[Tensor, Tensor] = {}
        self._bind()
        if parts.shares_gradients:
            raise UnsupportedError('"ddp" needs it; strategy = "merge" would train natively, faster')

    # Binding: done once, and again when a hook has replaced something.

    def _bind(self) -> None:
        parts, optimizer = self._parts, self._parts.rates.optimizer
        loss = parts.objective.loss
        plan = self._plan = ChainPlan(parts.network, self._data.inputs.shape[1:], training=True)
        recipes.groups_of(optimizer)
        loss_settings = recipes.loss_of(loss, plan.width)
        create_state(optimizer)
        self._group_of = {p: i for i, g in enumerate(optimizer.param_groups) for p in g["params"]}
        self._parameters = [parameter for _, parameter in plan.parameters()]
        self._written: list[Tensor] = []
        chain = self._chain = plan.chain(self._capacity, self._bind_parameter)
        chain.set_loss(*loss_settings)
        if not self._written:
            raise UnsupportedError("the optimizer has no parameter of the network to train")
        self._samples = recipes.samples_of(self._data.inputs, self._conformed(self._data.targets), plan.width)
        self._bind_settings()
        self._bind_epoch()
        states = [optimizer.state[p] for p in self._parameters if p in optimizer.state]
        dicts = [*plan.dicts, *watched_dicts(loss, "the loss"), *recipes.optimizer_hooks(optimizer)]
        unique = {id(d): d for d in [*dicts, vars(self._data), vars(optimizer), optimizer.state, *states]}
        self._structure = core.Watch(list(unique.values()), "_opt_called")
        self._held = list(dict.fromkeys([*self._parameters, *self._written]))
        self._seen = self._look()

    def _bind_parameter(self, name: str, parameter: Tensor) -> core.Parameter:
        optimizer, value = self._parts.rates.optimizer, array(parameter, name)
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise UnsupportedError(f"{name} has a gradient hook")
        if not parameter.requires_grad:
            return core.Parameter(value, None, None, [], 0)
        if parameter not in self._group_of:
            raise UnsupportedError(f"{name} is neither frozen nor in the optimizer")
        index, state = self._group_of[parameter], optimizer.state.get(parameter, {})
        keys = ["step" if "step" in state else None]
        keys += state_names(optimizer, optimizer.param_groups[index]) or ()
        step, *moments = [key and array(state[key], f"the {key} of {name}") for key in keys]
        self._written += [parameter, *(state[key] for key in keys if key)]
        if parameter not in self._gradients or self._gradients[parameter].shape != parameter.shape:
            self._gradients[parameter] = torch.empty_like(parameter.detach())  # a fused step never touches it
        gradient = array(self._gradients[parameter], name)
        return core.Parameter(value, gradient, step, moments, index)  # type: ignore[arg-type]

    def _bind_settings(self) -> None:
        parts, rates = self._parts, self._parts.rates
        seed = hash((parts.seed, parts.workers.rank)) % 2**64
        clips = self._clips = (rates.clip_norm, rates.clip_value)
        self._chain.set_optimizer(recipes.groups_of(rates.optimizer), clips[0] or 0, clips[1] or 0, seed)
        self._settings = core.Watch(rates.optimizer.param_groups, "lr")

    def _bind_epoch(self) -> None:
        if self._order is not None:
            losses = self._parts.run.losses[self._first :]
            self._chain.set_epoch(self._samples, self._order.numpy(), self._capacity, losses)

    def _conformed(self, targets: Any) -> Any:
        outputs = torch.empty((len(targets), self._plan.width), device="meta", dtype=torch.float32)
        try:
            return conformed_targets(self._parts.objective.loss, outputs, targets)
        except UsageError as error:
            raise UnsupportedError(str(error)) from None

    def _look(self) -> tuple[Any, ...]:
        """What can change without any dict changing."""
        return (
            list(map(_address, self._held)),
            [p.requires_grad + 2 * bool(p._backward_hooks or p._post_accumulate_grad_hooks) for p in self._parameters],
            len(self._parts.rates.optimizer.param_groups),
        )

    def refresh(self) -> bool:
        """Follows what hooks have changed. Returns whether the chain had to be made anew."""
        rates = self._parts.rates
        if not self._structure.changed() and self._look() == self._seen:
            if not self._settings.changed() and self._clips == (rates.clip_norm, rates.clip_value):
                return False
            try:
                self._bind_settings()
                return False
            except ValueError:  # the new settings need state that is not bound
                pass
        self._bind()
        return True

    def begin_epoch(self) -> None:
        run = self._parts.run
        self._order, self._first = self._feed.own_rows(), run.position
        self._epoch_rows = len(self._order)
        sizes = run.sizes[run.position :]
        sizes[:] = self._capacity
        if len(sizes):
            sizes[-1] = len(self._order) - self._capacity * (len(sizes) - 1)
        self._bind_epoch()

    # Steps.

    def train(self, steps: int, probe: Probe | None) -> None:
        parts, run, rates = self._parts, self._parts.run, self._parts.rates
        position = run.position - self._first
        rows_left = self._epoch_rows - position * self._capacity
        parts.values.batch, parts.values.fetch = {}, self._batch_value
        self._last = position
        if rows_left <= 0:  # the other workers have the epoch's last few samples
            done, parts.values.fetch = 1, None
        elif probe:
            done = self._probed_step(probe)
        else:
            if steps * self._capacity >= rows_left + self._capacity:
                steps -= 1
            factors = []
            if rates.factor:
                steps = min(steps, _MOST_FACTORS)
                factors = list(map(rates.factor, range(run.step, run.step + steps)))
            done = self._chain.train(
                position, steps, run.step, rates.unfactored(), factors, CALL_SECONDS, torch.get_num_threads()
            )
            self._last += done - 1
        _bump_versions(self._written)
        if done:
            run.count(done, self._feed.skip(done), max(0, min(rows_left, done * self._capacity)))
        if rates.factor:
            rates.move_to(run.step)
        if done < steps and not math.isfinite(run.losses[run.position]):
            self._last = run.position - self._first
            self._fail(self._data.take(self._rows()))

    def _rows(self) -> Tensor:
        assert self._order is not None
        return self._order[self._last * self._capacity :][: self._capacity]

    def _batch_value(self, key: str) -> Any:
        if key == "loss":
            return torch.tensor(self._parts.run.losses[self._first + self._last])
        if key == "outputs":
            return self._read("", len(self._rows()))
        return getattr(self._data, key).index_select(0, self._rows())

    def _read(self, layer: str, rows: int) -> Tensor:
        stage, applied, shape = self._plan.outputs[layer]
        values = torch.empty(rows, math.prod(shape), dtype=torch.float32)
        self._chain.read(stage, applied, values.numpy())
        return values.reshape(rows, *shape)

    def _probed_step(self, probe: Probe) -> int:
        """The split form of a step, which gives the fused one's bits."""
        parts, run, values = self._parts, self._parts.run, self._parts.values
        batch = self._data.take(self._rows())
        values.batch, values.fetch = {"inputs": batch.inputs, "targets": batch.targets}, None
        probe.fire("batch")
        batch = Batch(values.batch["inputs"], values.batch["targets"], batch.rows)
        try:
            if "batch" in probe.phases:
                self.refresh()
            if getattr(batch.inputs, "shape", ())[1:] != self._data.inputs.shape[1:]:
                raise UnsupportedError("a hook changed the shape of the samples")
            if not 0 < len(batch.inputs) <= self._capacity or batch.inputs.requires_grad:
                raise UnsupportedError("a hook made the batch larger, or asked for its gradient")
            targets = self._conformed(batch.targets)
            samples = recipes.samples_of(batch.inputs, targets, self._plan.width)
        except UnsupportedError as why:
            raise HandOver(str(why), batch) from None
        loss = self._chain.gradients(samples, run.step, torch.get_num_threads())
        run.losses[run.position] = loss
        if not math.isfinite(loss):
            self._fail(batch)
        rows = len(batch.inputs)
        values.batch |= {"outputs": self._read("", rows), "loss": torch.tensor(loss)}
        names = layers_matching(parts.network, probe.activations)
        values.publish_activations({name: self._read(name, rows) for name in names})
        if (probe.keeps_gradients or "gradients" in probe.phases) and not self._gradients_survive(probe):
            parts.clip()
            parts.rates.optimizer.step()
            return 1
        self._chain.apply([g["lr"] for g in parts.rates.optimizer.param_groups], torch.get_num_threads())
        return 1

    def _gradients_survive(self, probe: Probe) -> bool:
        """Shows hooks the gradients. False if they then left an update that only torch can make."""
        parts = self._parts
        learning = [p for p in self._parameters if p.requires_grad]
        for parameter in learning:
            parameter.grad = self._gradients[parameter].clone()
        parts.values.publish_gradients(parts.gradients())
        if "gradients" not in probe.phases:
            return True
        probe.fire("gradients")
        try:
            if self.refresh() or any(parameter.grad is None for parameter in learning):
                return False
        except UnsupportedError:
            return False
        for parameter in learning:
            self._gradients[parameter].copy_(parameter.grad)  # type: ignore[arg-type]
        return True

    def _fail(self, batch: Batch) -> None:
        parts, run = self._parts, self._parts.run
        if isinstance(loss := parts.objective.loss, nn.CrossEntropyLoss):
            check_labels(self._conformed(batch.targets), self._plan.width, loss.ignore_index)
        raise non_finite_loss(parts, run.step + 1, float(run.losses[run.position]), [batch])


class HandOver(UnsupportedError):
    """The batch hooks have run, and have left a step that the torch engine must finish."""

    def __init__(self, reason: str, batch: Batch) -> None:
        super().__init__(reason)
        self.batch = batch
