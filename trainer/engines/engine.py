"""What an engine must do. To add one, subclass `Engine` and list it in `choice.py`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.step import Step, Update
from trainer.native.finite import squared_norm, squared_norm_on_device
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.replaying.whole_calls import WholeCalls
from trainer.networks.loss_result import LossResult

CALL_SECONDS = 0.05  # The loop wants control back after this long, for timed hooks and signals.


@dataclass(frozen=True)
class EngineOptions:
    """Options that `EngineChoice` passes to each engine."""

    limit: Callable[[str], RetraceLimit]  # by the name of what is recorded; it outlasts the engine
    steps: WholeCalls  # the recordings of whole steps, which outlast the engine too
    must_be_faster: bool = False  # whether the engine should leave to torch what that would do faster


class Engine(Protocol):
    """Does a step's arithmetic, on the network's own parameters and the optimizers' own state.

    It knows nothing of hooks or counters: `Updater` calls it phase by phase. The constructor, `forward` and
    `after_step` raise `UnsupportedError` for what it cannot run, and the next engine then takes over.
    """

    phases: ClassVar[Sequence[str]]  # the phases of a step in which it lets hooks change things
    is_confirmed: bool = True  # false while only a first step can show whether it can run this job
    may_fuse: bool = False  # whether `run_fused` is worth asking after each step that it has not made

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None: ...

    def refresh(self) -> None:
        """Catches up with what hooks have changed. It is also called before the first step."""

    def zero_grad(self) -> None: ...

    def no_sync(self) -> AbstractContextManager[None]:
        """Returns the context for each micro-batch but the last, in which workers do not exchange gradients."""
        return nullcontext()

    def expect_factor(self, planned: Any, per_weight: float) -> None:
        """Announces the factor on the next loss: `per_weight` times the weight that it returns, or else `planned`."""
        return None

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        """Returns the loss and outputs, and the outputs of the layers that the patterns in `activations` match.

        It may leave the network's outputs for `last_batch_value` to give.
        """

    def backward(self, loss: Tensor) -> None: ...

    def end_backward(self, hooks_see_gradients: bool) -> None:
        """Completes the gradients after a step's last pass, if there are several micro-batches or workers."""
        return None

    def expose_gradients(self) -> None:
        """Sees to it that hooks may keep or change each parameter's `grad` before `step_optimizers`."""
        return None

    def gradients_by_parameter(self, update: Update) -> dict[Tensor, Tensor]:
        return {p: grad for each in update.optimizers for p in each.parameters() if (grad := p.grad) is not None}

    def gradients(self, update: Update) -> list[Tensor]:
        """Returns the gradients that `step_optimizers` is about to use."""
        return list(self.gradients_by_parameter(update).values())

    def squared_gradient_norm(self, update: Update) -> float | Tensor:
        """Returns the sum of their squares: a float, or a tensor if reading it would wait for an accelerator."""
        gradients = self.gradients(update)
        if gradients and not gradients[0].is_cpu:
            return squared_norm_on_device(gradients, gradients[0].device)
        return squared_norm(gradients)

    def step_optimizers(self, update: Update, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        """Clips the gradients and updates the weights. On an accelerator, a true `skip` cancels the update."""

    def after_step(self) -> None:
        """Lets the engine give up after a step that was made phase by phase."""
        return None

    def close(self) -> None:
        """Lets go of what it has made no more steps for. The parameters' `grad` must outlast it."""
        return None

    # An engine that can make whole steps faster than phase by phase also has these.

    def begin_epoch(self, losses: NDArray[np.float32], norms: NDArray[np.float32]) -> None:
        """Starts an epoch. Both arrays have a place for each step that is left, for `run_fused` to fill."""
        return None

    def run_fused(self, steps: int, first_step: int) -> tuple[int, dict[str, Any]]:
        """Makes up to `steps` whole steps within about `CALL_SECONDS`, and returns how many, and the last loss's parts.

        If it makes none, the next step is made phase by phase. So it stops before any step that is out of the ordinary.
        """
        return 0, {}

    def last_batch_value(self, key: str) -> Any:
        """Returns the `inputs`, `targets`, `outputs` or `loss` of the last step, if that has not given it."""
        return None
