"""The torch engine, with the network as one native node of autograd."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.data.sets import Arrays
from trainer.engines.engine import Terms
from trainer.engines.native_engine import check_device
from trainer.engines.step import Step, Update
from trainer.engines.torch_engine import TorchEngine
from trainer.native.accelerated import Accelerator, Diversion
from trainer.native.capture.reach import Reach
from trainer.native.capture.snapshot import Snapshot
from trainer.native.node import run_as_node
from trainer.native.tensors import UnsupportedError
from trainer.networks.activations import capturing, layers_matching
from trainer.networks.calling import arguments_for
from trainer.networks.results import Result

_UNCALLED = (UnsupportedError, "the loss calls parts of the network, and not the whole")


class HybridEngine(TorchEngine):
    """A call that cannot run natively is left to torch. The engine gives up after a step that had no other."""

    def __init__(self, step: Step, batcher: Batcher, terms: Terms) -> None:
        super().__init__(step, batcher, terms)
        check_device(step)
        self._accelerator, self._size = Accelerator(terms.recordings, terms.must_gain), batcher.batch_size
        self._has_run, self._refusal = False, _UNCALLED
        self._seed, self._done = batcher.own_seed, 0  # the step's samples so far: the masks are the native engine's
        data = batcher.data
        # Other data, and a loss that runs the network itself, are the user's code, which may count its calls.
        self.is_settled = isinstance(data, Arrays) and not data.spec.whole
        if self.is_settled:
            self._accelerator.prepared(*arguments_for(step.network, next(data.batches(batcher.batch_size)).inputs))
        else:
            Reach(Snapshot()).explore(step.network)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        network, seen = self._step.network, list[dict[str, Tensor]]()
        layers, self._accelerator.recordings.calls = layers_matching(network, activations), step

        def watch() -> None:
            """Of layers that torch runs, as when a loss calls them itself. A recording must not meet these hooks."""
            seen.append(taps.enter_context(capturing(network, activations)) if activations else {})

        def run(plainly: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
            taps.close()
            try:
                recording, inputs = self._accelerator.prepared(args, kwargs, list(layers.values()))
                output, found = run_as_node(recording, inputs, (self._seed, step, self._done))
            except UnsupportedError as why:
                self._refusal = (type(why), str(why))
            else:
                self._has_run, self._done = True, self._done + len(inputs[0])
                seen.append({name: found[module] for name, module in layers.items() if module in found})
                return output
            finally:
                watch()
            return plainly(*args, **kwargs)

        with ExitStack() as taps, Diversion(network, run):
            watch()
            result, _ = super().forward(update, batch, step, ())
        self._has_run |= batch.rows < self._size and self.is_settled  # a short batch says nothing of the others
        return result, {name: tensor for each in seen for name, tensor in each.items()}

    def review(self) -> None:
        has_run, (kind, why) = self._has_run, self._refusal
        self._has_run, self._refusal, self._done, self.is_settled = False, _UNCALLED, 0, True
        if not has_run:
            raise kind(why)
