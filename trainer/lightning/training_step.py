"""A module's `training_step` as a run's loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.core.containers import map_tensors
from trainer.core.errors import RunError, UsageError
from trainer.lightning.overrides import reads_batch_index, takes_batch_index
from trainer.lightning.stand_in import Given, StandInTrainer
from trainer.networks.objective import SelfSteppingLoss


@contextmanager
def attached(trainer: StandInTrainer, module: Any) -> Iterator[None]:
    """Has the stand-in serve `module`, which may be a copy of the run's, such as an average."""
    before = (trainer.lightning_module, module._trainer)
    if before == (module, trainer):
        yield
        return
    trainer.lightning_module = module
    attach(trainer, module)
    try:
        yield
    finally:
        trainer.lightning_module, module.trainer = before


def attach(trainer: StandInTrainer, module: Any) -> None:
    module.trainer = trainer
    # `self.log` would otherwise fill this table of ids in mid-run, and a checkpoint would then hold it.
    metrics = {id(each): name for name, each in module.named_modules() if hasattr(each, "_forward_cache")}
    if metrics:
        module._metric_attributes = metrics


def _split_output(output: Any) -> tuple[Tensor | None, dict[str, Any]]:
    """Returns the loss in what `training_step` returned, and the rest."""
    if output is None or isinstance(output, Tensor):
        return output, {}
    if not isinstance(output, Mapping):
        raise UsageError(f"training_step returned a {type(output).__name__}; return the loss, a dict or None")
    return output.get("loss"), {name: value for name, value in output.items() if name != "loss"}


class TrainingStep:
    """The function of a `BatchLoss`. What the step logs becomes the loss's parts."""

    has_late_parts = True  # Hooks log too, and some values exist only at an epoch's end.

    def __init__(self, given: Given, keeps_outputs: bool) -> None:
        self._given = given
        self._keeps_outputs = keeps_outputs
        self._takes_index = takes_batch_index(given.module.training_step)
        self._reads_index = reads_batch_index(given.module, "training_step")
        # Lightning divides by this even in an epoch's last, shorter step. The engine adds the batches up.
        self._accumulate = given.run_options.accumulate
        self._divisor = self._accumulate * given.workers.count

    @property
    def user_function(self) -> Any:
        return self._given.module.training_step

    def __call__(self, module: Any, batch: Any) -> dict[str, Any]:
        trainer = self._given.active
        logged = trainer.logged["train"]
        with attached(trainer, module):
            logged.begin_batch(batch, is_counted=torch.is_grad_enabled() and module is self._given.module)
            loss, outputs = self._run(trainer, batch)
        return {"loss": loss, "outputs": outputs, **logged.take_step_values()}

    def _run(self, trainer: StandInTrainer, batch: Any) -> tuple[Tensor, Any]:
        loss, extra = self._forward(trainer, batch)
        if loss is None:  # The batch is skipped.
            return torch.zeros((), device=trainer.lightning_module.device), {} if self._keeps_outputs else None
        outputs = self._outputs(loss, extra) if self._keeps_outputs else None
        return loss if self._divisor == 1 else loss / self._divisor, outputs

    def _forward(self, trainer: StandInTrainer, batch: Any) -> tuple[Tensor | None, dict[str, Any]]:
        index = [0] * self._takes_index  # A step that never looks at it is the same for every batch.
        if self._reads_index:
            index = [trainer.batch_index]
        output = trainer.call_module("training_step", batch, *index)
        loss, extra = _split_output(output)
        if loss is None and output is not None and trainer.lightning_module.automatic_optimization:
            raise UsageError("training_step returned a dict without a loss; add one, or return None to skip the batch")
        return (loss.reshape(()) if isinstance(loss, Tensor) and loss.ndim and loss.numel() == 1 else loss), extra

    def _outputs(self, loss: Tensor, extra: dict[str, Any]) -> dict[str, Any]:
        return {"loss": loss.detach() / self._accumulate, **map_tensors(Tensor.detach, extra)}


class SelfSteppingTrainingStep(TrainingStep):
    """The whole of a batch's work, for manual optimization, or for a module that overrides a part of the update."""

    def __init__(self, given: Given) -> None:
        super().__init__(given, keeps_outputs=True)
        self.loss = SelfSteppingLoss(self)

    def _run(self, trainer: StandInTrainer, batch: Any) -> tuple[Tensor, Any]:
        module = trainer.lightning_module
        if self.loss.is_last is None and module.automatic_optimization:
            return super()._run(trainer, batch)
        if self.loss.is_last is None:
            raise RunError("under manual optimization, training_step cannot be tried without training")
        trainer.strategy.loss = self.loss
        losses = trainer.strategy.backward_losses = list[Tensor]()
        if module.automatic_optimization:
            outputs = self._optimize(trainer, batch)
        else:
            loss, outputs = self._forward(trainer, batch)
            outputs = outputs if loss is None else {"loss": loss.detach(), **outputs}
        if not self.loss.is_last:
            trainer.call("on_train_batch_end", outputs, batch, trainer.batch_index)
        total = outputs["loss"].mean() if "loss" in outputs else sum(losses, torch.zeros((), device=module.device))
        return total, outputs

    def _optimize(self, trainer: StandInTrainer, batch: Any) -> dict[str, Any]:
        optimizer = trainer.optimizers[0]
        position = (trainer.current_epoch, trainer.batch_index)
        outputs: dict[str, Any] = {}

        @torch.enable_grad()
        def closure() -> Tensor | None:
            loss, extra = self._forward(trainer, batch)
            if trainer.batch_index % self._accumulate == 0:
                trainer.call("on_before_zero_grad", optimizer)
                trainer.call_module("optimizer_zero_grad", *position, optimizer)
            if loss is None:
                return None
            outputs.update(self._outputs(loss, extra))
            return trainer.strategy.backward(loss / self._accumulate, optimizer)

        if self.loss.is_last:
            trainer.call_module("optimizer_step", *position, trainer.strategy._lightning_optimizers[0], closure)
        else:
            closure()
        return outputs
