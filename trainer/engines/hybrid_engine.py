"""The torch engine, with the largest modules that can be replayed as native nodes of autograd."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.engine import EngineOptions
from trainer.engines.kernel_engine import KernelEngine
from trainer.engines.step import Step, Update
from trainer.native.replaying.autograd_node import ModuleCall
from trainer.native.replaying.forward_patch import ForwardPatch
from trainer.native.replaying.module_calls import ModuleCalls, can_replay_now
from trainer.native.tensors import UnsupportedError
from trainer.native.tracing.trace import ignore_module
from trainer.networks.activations import capture_outputs, layers_matching
from trainer.networks.loss_result import LossResult

ignore_module(__name__)

_LEAST_NODES = 8  # in a forward pass; a native node costs about as much as torch takes for so many


class _Candidate:
    """A module that may run natively."""

    def __init__(self, name: str, module: nn.Module, calls: ModuleCalls, engine: "HybridEngine") -> None:
        self.name = name
        self.module = module
        self.calls = calls
        self.patch = ForwardPatch(module, functools.partial(engine.call_module, self))
        self.inside = set(module.modules())
        self.nested: list[_Candidate] = []  # the candidates inside it, and itself


class HybridEngine(KernelEngine):
    """Each call of a module is offered to the kernels. If they refuse, it runs in Python and offers its parts."""

    precisions = ("float32",)

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        super().__init__(step, batcher, options)
        self._options = options
        self._candidates: list[_Candidate] = []
        self._candidates_for: object = None  # the list of parameters that the network had when they were found
        self._is_in_forward = False
        self._step_number = 0
        self._rows = 0  # of the batch that is under way
        self._is_promising = False  # whether a call of this step has run natively, or may in a later one
        self._refusal = ""  # the reason of the first module that has given up
        # For a pass whose activations are wanted:
        self._layers: dict[str, nn.Module] = {}
        self._captured: dict[str, Tensor] = {}
        self._forward_hooks = ExitStack()

    def refresh(self) -> None:
        super().refresh()
        if self._candidates_for is self._parameters:
            return
        self._candidates_for = self._parameters
        least_nodes = _LEAST_NODES if self._options.must_be_faster else 0
        self._candidates = []
        for name, module in self._step.network.named_modules():
            is_single_layer = type(module).__module__.startswith("torch.nn.") and not module._modules
            if name and is_single_layer and not isinstance(module, nn.RNNBase):
                continue
            calls = ModuleCalls(module, self._options.limit(f"layers.{name}"), True, least_nodes)
            self._candidates.append(_Candidate(name, module, calls, self))
        by_module = {each.module: each for each in self._candidates}
        for each in self._candidates:
            each.nested = [by_module[module] for module in each.inside if module in by_module]

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        self._step_number = step
        self._rows = batch.rows
        self._layers = layers_matching(self._step.network, activations)
        captured = self._captured = {}
        self._patch(self._candidates)
        self._is_in_forward = True
        try:
            with self._forward_hooks:
                self._hook_layers()
                result, _ = super().forward(update, batch, step, ())
        finally:
            self._is_in_forward = False
            for each in self._candidates:
                each.patch.remove()
        return result, captured

    @staticmethod
    def _patch(candidates: list[_Candidate]) -> None:
        for each in candidates:
            if not each.calls.limit.obstacle:
                each.patch.install()

    def _hook_layers(self) -> None:
        if self._layers:
            self._forward_hooks.enter_context(capture_outputs(self._layers, self._captured))

    def call_module(self, candidate: _Candidate, args: Any, kwargs: dict[str, Any]) -> Any:
        if not can_replay_now():
            self._refusal = self._refusal or "its modules run in a checkpoint, or under a mode such as autocast"
            return candidate.patch.__wrapped__(*args, **kwargs)
        found = self._offer(candidate, (args, kwargs))
        obstacle = candidate.calls.limit.obstacle
        has_untried_parts = found is not None and len(candidate.nested) > 1
        self._is_promising |= not obstacle or has_untried_parts
        if obstacle and not self._refusal:
            self._refusal = f"in layers.{candidate.name}, {obstacle}" if candidate.name else obstacle
        if found is None:
            return candidate.patch.__wrapped__(*args, **kwargs)
        (output, captured), is_native = found
        self.is_confirmed |= is_native
        self._captured |= captured
        return output

    def _offer(self, candidate: _Candidate, arguments: Any) -> Any:
        """Has the kernels try a call."""
        layers = {
            name: each
            for name, each in self._layers.items()
            if each in candidate.inside and each is not candidate.module
        }
        module = candidate.module

        def call(given: Any) -> tuple[Any, dict[str, Tensor]]:
            with capture_outputs(layers, captured := dict[str, Tensor]()):
                return module.forward(*given[0], **given[1]), captured

        noise = self.next_noise(self._step_number, self._rows)
        unpatched = functools.partial(self._unpatched, candidate)
        with unpatched():
            return candidate.calls(
                ModuleCall(call, arguments, lambda: noise, noise.step, noise.samples, layers, unpatched)
            )

    @contextmanager
    def _unpatched(self, candidate: _Candidate) -> Iterator[None]:
        """Takes our patches and hooks off a module, since a recording must meet neither."""
        self._forward_hooks.close()
        for each in candidate.nested:
            each.patch.remove()
        try:
            yield
        finally:
            if self._is_in_forward:
                self._patch(candidate.nested)
                self._hook_layers()

    def after_step(self) -> None:
        is_promising = self._is_promising
        self._is_promising = False
        if not is_promising:
            raise UnsupportedError(self._refusal or "the loss calls no module that has more than one layer")

    def close(self) -> None:
        self._candidates = []
        self._candidates_for = None
