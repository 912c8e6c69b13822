"""What an engine must do. To add one, subclass `Engine` and list it in `choice.py`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.engines.step import Step, Update
from trainer.native.recordings import Recordings
from trainer.networks.results import Result

CALL_SECONDS = 0.05  # after which the loop wants control back, for timed hooks and signals


@dataclass(frozen=True)
class Terms:
    """On which an engine is offered a run."""

    recordings: Recordings  # of the network, which outlast the engine
    must_gain: bool = False  # whether it should refuse a step that torch would make faster


class Engine(Protocol):
    """Does a step's arithmetic, on the network's own parameters and the optimizers' own state.

    It knows nothing of hooks or counters: `Stepper` calls it phase by phase. The constructor, `refresh`, `forward`,
    `review` and `run_fused` raise `UnsupportedError` for what it cannot run, and the torch engine then takes over.
    """

    phases: ClassVar[Sequence[str]]  # those of a step in which hooks can change things
    is_settled: bool = True  # false while only a first step can show whether it runs this job

    def __init__(self, step: Step, batcher: Batcher, terms: Terms) -> None: ...

    def refresh(self) -> None:
        """Follows what hooks have changed. It is also called before the first step."""

    def zero_grad(self) -> None: ...

    def accumulating(self) -> AbstractContextManager[None]:
        """Around each micro-batch but the last."""
        return nullcontext()

    def weigh(self, share: Any) -> None:
        """Before each of several micro-batches: the factor that `backward` will find on its loss."""
        return None

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        """The loss and outputs, and the outputs of the layers that the patterns `activations` ask for."""

    def backward(self, loss: Tensor) -> None: ...

    def end_backward(self, is_seen: bool) -> None:
        """After the last of several micro-batches, or with several workers. `is_seen`: by a hook of this worker."""
        return None

    def show_gradients(self) -> None:
        """Puts the gradients in each parameter's `grad`, where hooks may change them before `apply`."""

    def gradients_by_parameter(self, update: Update) -> dict[Tensor, Tensor]:
        return {p: grad for each in update.optimizers for p in each.parameters() if (grad := p.grad) is not None}

    def gradients(self, update: Update) -> list[Tensor]:
        """Those that `apply` is about to use, for the check that they are finite."""
        return list(self.gradients_by_parameter(update).values())

    def apply(self, update: Update, loss: Tensor, recompute: Callable[[], Tensor], skip: Tensor | None) -> None:
        """Clips the gradients, and has the optimizers use them. On an accelerator, `skip` may call that off."""

    def review(self) -> None:
        """After a step that was made phase by phase."""
        return None

    def hand_over(self) -> None:
        """When the torch engine takes over: puts the gradients of the step's earlier micro-batches in `grad`."""
        return None

    # An engine that can make whole steps faster than phase by phase also has these.

    def begin_epoch(self, losses: NDArray[np.float32]) -> None:
        """`losses` has a place for each step that is left, for `run_fused` to fill."""
        return None

    def run_fused(self, steps: int, first_step: int) -> int:
        """Makes up to `steps` whole steps within about `CALL_SECONDS`, and returns how many.

        After 0, the next is made phase by phase. So it stops before any step that is out of the ordinary.
        """
        return 0

    def recall(self, key: str) -> Any:
        """The `inputs`, `targets`, `outputs` or `loss` of the last fused step."""
        return None
