"""Gives each validation pass of a run the context in which it leaves training's attributes as they were."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

from trainer.core.fingerprints import fingerprint
from trainer.core.modules import enter_training_mode
from trainer.core.randomness import fork_rng
from trainer.data.batching.batchers import Batcher
from trainer.engines.borrowed_gradients import gradients_set_aside
from trainer.engines.step import Step
from trainer.scheduling.state import Counters
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.training.training_attributes import TrainingAttributes
from trainer.training.user_state import attributes_in_passes, attributes_in_step, external_tensors


class ValidationPasses:
    def __init__(self, step: Step, batcher: Batcher, counters: Counters, is_alone: bool) -> None:
        self._step = step
        self._batcher = batcher
        self._counters = counters
        self._is_alone = is_alone  # A trial pass of one worker among several might wait for the others.
        self.attributes: TrainingAttributes | None = None  # once the run has been started

    def preserved(self) -> AbstractContextManager[None]:
        attributes = self.attributes or TrainingAttributes(attributes_in_passes(self._step))
        may_try = not self._counters.step and self._is_alone and self._batcher.data.is_repeatable
        return attributes.preserved(self._first_pass if may_try else None)

    def state(self) -> Any:
        """Returns something that changes with what the layers and losses hold, apart from the network's weights."""
        return self.attributes and (fingerprint(external_tensors(self._step)), self.attributes.signatures())

    @contextmanager
    def _first_pass(self) -> Iterator[None]:
        """Inside the block, the user's objects are as one training pass of each loss leaves them."""
        step = self._step
        data = self._batcher.data
        parameters = list(step.network.parameters())
        with preserve_attributes(attributes_in_step(step, data)), fork_rng(), step.inspecting():
            enter_training_mode(step.network)
            # It may take a batch hook to make the batch fit. Any other error comes again in step 1.
            with gradients_set_aside(parameters), suppress(Exception), torch.enable_grad(), step.precision.autocast():
                batch = next(data.batches(self._batcher.batch_size))
                for update in step.updates:
                    update.objective(step.network, batch.inputs, batch.targets)
            yield
