"""Runs the hooks of the `batch`, `loss` and `gradients` phases, and takes over what they change."""

from torch import Tensor

from trainer.core.log import logger
from trainer.data.batching.batch import Batch
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.borrowed_gradients import gradients_set_aside
from trainer.engines.step import Step, Update
from trainer.engines.step_values import StepValues
from trainer.networks.loss_result import LossResult
from trainer.networks.objective import SelfSteppingLoss
from trainer.scheduling.step_hooks import StepHooks


class HookPhases:
    def __init__(self, step: Step, engine: ActiveEngine, values: StepValues) -> None:
        self._step = step
        self._engine = engine
        self._values = values
        self._looks_left = 3  # for gradients that the loss leaves, which a recorded pass does not show

    def forward(self, update: Update, batch: Batch, hooks: StepHooks | None) -> tuple[LossResult, Tensor]:
        """Runs the `batch` phase, the forward pass and the `loss` phase. Returns the result and its detached loss."""
        values = self._values.batch = {"inputs": batch.inputs, "targets": batch.targets}
        steps_itself = isinstance(update.objective.loss, SelfSteppingLoss)
        if hooks and "batch" in hooks.phases:
            # Whatever gradients these hooks take or clear for their own ends stay out of the update.
            with gradients_set_aside([] if steps_itself else list(update.parameters())):
                hooks.fire("batch")
            batch.inputs = values["inputs"]
            batch.targets = values["targets"]
        cleared = (
            [p for p in update.parameters() if p.grad is None] if self._looks_left > 0 and not steps_itself else ()
        )
        self._looks_left -= 1
        result, activations = self._engine.forward(update, batch, hooks.activations if hooks else ())
        if cleared and any(each.grad is not None and each.grad.any() for each in cleared):
            self._looks_left = 0
            logger.warning(
                "the loss calls backward() itself, and those gradients are added to the update; "
                "if they only serve it, as an attack's do, call network.zero_grad() before it returns"
            )
        self._values.fetch = self._engine.current.last_batch_value
        if result.outputs is not None:
            values["outputs"] = result.outputs
        if hooks and "loss" in hooks.phases:
            result.loss = self._loss_phase(update, result.loss, activations, hooks)
        if activations:
            self._values.publish_activations({name: each.detach() for name, each in activations.items()})
        values["loss"] = result.loss.detach()
        if isinstance(values.get("outputs"), Tensor):
            values["outputs"] = values["outputs"].detach()
        return result, values["loss"]

    def _loss_phase(self, update: Update, loss: Tensor, activations: dict[str, Tensor], hooks: StepHooks) -> Tensor:
        """Returns the loss that a hook wrote, or else the loss of the outputs and targets that the hooks left."""
        values = self._values.batch
        outputs = values.setdefault("outputs", None)
        targets = values["targets"]
        values["loss"] = loss
        self._values.publish_activations(activations)
        hooks.fire("loss")
        if values["loss"] is not loss:
            loss = values["loss"]
        elif values["outputs"] is not outputs or values["targets"] is not targets:
            with self._step.precision.autocast():
                loss = update.objective.from_outputs(values["outputs"], values["targets"]).loss
        return loss

    def after_backward(self, update: Update, hooks: StepHooks) -> None:
        """Publishes `grads.*` if a hook wants them, and runs the `gradients` phase."""
        if not hooks.needs_gradients:
            return
        self._engine.current.expose_gradients()
        self._values.publish_gradients(self._named_gradients(update))
        hooks.fire("gradients")
        # Clipping works in place, and hooks that read `grads.*` after the update must find them unclipped.
        if hooks.keeps_gradients and any(each.clipping for each in update.optimizers):
            self._values.publish_gradients({name: each.clone() for name, each in self._named_gradients(update).items()})

    def after_skipped_update(self, update: Update, hooks: StepHooks | None) -> None:
        """Publishes the zeroed gradients, so that a hook which reads them finds that no update was made."""
        if hooks and hooks.keeps_gradients:
            self._values.publish_gradients(self._named_gradients(update))

    def _named_gradients(self, update: Update) -> dict[str, Tensor]:
        """Returns the gradients by parameter name. With several losses, only those of `update`'s optimizers."""
        own = set(update.parameters()) if len(self._step.updates) > 1 else None
        named = self._step.network.named_parameters(remove_duplicate=False)
        return {name: p.grad for name, p in named if p.grad is not None and (own is None or p in own)}
