"""The torch engine, with the network as one native node of autograd."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.data.batching.datasets import ArrayData
from trainer.engines.engine import EngineOptions
from trainer.engines.native_engine import check_device
from trainer.engines.step import Step, Update
from trainer.engines.torch_engine import TorchEngine
from trainer.native.accelerated import Accelerator, Diversion
from trainer.native.capture.reach import Reach
from trainer.native.capture.snapshot import Snapshot
from trainer.native.node import run_as_node
from trainer.native.tensors import UnsupportedError
from trainer.networks.activations import capture_activations, layers_matching
from trainer.networks.forward_calls import forward_arguments
from trainer.networks.loss_result import LossResult

_NETWORK_NOT_CALLED = (UnsupportedError, "the loss calls parts of the network, and not the whole")


class HybridEngine(TorchEngine):
    """Runs each call of the network natively if it can, and gives up after a step in which it never could."""

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        super().__init__(step, batcher, options)
        check_device(step)
        self._accelerator = Accelerator(options.recordings, options.must_be_faster)
        self._batch_size = batcher.batch_size
        self._has_run_natively = False  # whether a call of this step has run natively
        self._refusal = _NETWORK_NOT_CALLED
        # These two pick the dropout masks, which are the same as the native engine's.
        self._seed = batcher.own_seed
        self._samples_done = 0  # the step's samples so far
        data = batcher.data
        # Other data, and a loss that runs the network itself, are the user's code, which may count its calls.
        self.is_confirmed = isinstance(data, ArrayData) and not data.spec.whole
        if self.is_confirmed:
            self._accelerator.prepared(*forward_arguments(step.network, next(data.batches(batcher.batch_size)).inputs))
        else:
            Reach(Snapshot()).explore(step.network)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        network = self._step.network
        captured: list[dict[str, Tensor]] = []
        layers = layers_matching(network, activations)
        self._accelerator.recordings.calls = step

        def hook_activations() -> None:
            """Captures the layers that torch runs, as when a loss calls them. A trace must not meet these hooks."""
            captured.append(
                forward_hooks.enter_context(capture_activations(network, activations)) if activations else {}
            )

        def run(torch_forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            forward_hooks.close()
            try:
                recording, inputs = self._accelerator.prepared(args, kwargs, list(layers.values()))
                output, found = run_as_node(recording, inputs, (self._seed, step, self._samples_done))
            except UnsupportedError as why:
                self._refusal = (type(why), str(why))
            else:
                self._has_run_natively = True
                self._samples_done += len(inputs[0])
                captured.append({name: found[module] for name, module in layers.items() if module in found})
                return output
            finally:
                hook_activations()
            return torch_forward(*args, **kwargs)

        with ExitStack() as forward_hooks, Diversion(network, run):
            hook_activations()
            result, _ = super().forward(update, batch, step, ())
        # A short batch that was refused says nothing about the full ones.
        self._has_run_natively |= batch.rows < self._batch_size and self.is_confirmed
        return result, {name: tensor for each in captured for name, tensor in each.items()}

    def after_step(self) -> None:
        has_run = self._has_run_natively
        error_type, why = self._refusal
        self._has_run_natively = False
        self._refusal = _NETWORK_NOT_CALLED
        self._samples_done = 0
        self.is_confirmed = True
        if not has_run:
            raise error_type(why)
