"""What a step does, beyond what DDP or FSDP do, to keep several workers in agreement."""

from torch import Tensor, nn

from trainer.data.batching.batch import Batch
from trainer.distributed.workers import Workers
from trainer.engines.engine import Engine
from trainer.engines.step import Step, Update
from trainer.optim.closures import reads_loss
from trainer.scheduling.step_hooks import StepHooks


def min_microbatches(step: Step, accumulate: int, workers: Workers) -> int:
    """Returns how many forward passes this worker must make in each step, even if it is short of samples.

    FSDP and `SyncBatchNorm` wait for the other workers in each pass, so all must make as many.
    """
    has_sync_norm = workers.count > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in step.network.modules())
    return accumulate if has_sync_norm or step.strategy.is_sharded else 1


def padded(batches: list[Batch], count: int) -> list[Batch]:
    """Returns `batches`, brought up to `count` with fillers. A filler is run, but counts as zero rows."""
    filler = Batch(batches[0].inputs, batches[0].targets, 0)
    return batches + [filler] * (count - len(batches))


class ReplicaSync:
    """Averages gradients and losses over the replicas, which are the workers that share their gradients."""

    def __init__(self, step: Step) -> None:
        self._strategy = step.strategy
        self.count = step.strategy.replicas.count
        # The optimizers may train more than the network, such as a loss's temperature. DDP and FSDP miss those.
        self._outside_network: set[Tensor] = set()
        if self.count > 1:
            trained = {parameter for update in step.updates for parameter in update.parameters()}
            self._outside_network = trained.difference(step.network.parameters())

    def finish_gradients(self, update: Update, engine: Engine, hooks: StepHooks | None) -> None:
        """Averages the gradients that the last backward pass has left unaveraged."""
        engine.end_backward(hooks is not None and hooks.needs_gradients)
        if self._outside_network:
            self._strategy.average_gradients([p for p in update.parameters() if p in self._outside_network])

    def loss_for_optimizers(self, update: Update, loss: Tensor) -> Tensor:
        """Returns the replicas' mean loss if an optimizer reads it, since all must then take the same decisions."""
        if self.count == 1 or not any(reads_loss(each.optimizer) for each in update.optimizers):
            return loss
        return self._strategy.replicas.all_reduce(loss.clone()) / self.count

    def loss_to_record(self, loss: Tensor, samples: int, own_samples: int) -> Tensor:
        """Rescales this worker's loss, so that the workers' mean, weighted by their samples, is the step's loss."""
        if not own_samples:
            return loss
        return loss * (samples / (self.count * own_samples))
