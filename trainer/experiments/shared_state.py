"""Detects weights, optimizers and hooks that leak from one fold or trial into the next."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.fingerprints import fingerprint
from trainer.core.randomness import fork_rng
from trainer.facade import Trainer
from trainer.hooks.export import Export
from trainer.hooks.stopping import EarlyStop
from trainer.scheduling.options import option


class SharedStateError(UsageError):
    """Raised if runs share learnt state. All the runs are at fault, so a sweep does not fail just one trial."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"the runs share {part}, so each would go on from what the one before has learnt, and the scores would be "
            "wrong; build it inside the function that makes the run, or use copy.deepcopy of an untrained one there"
        )

    def __reduce__(self) -> Any:
        return UsageError, self.args


def _optimizers(run: Trainer) -> list[torch.optim.Optimizer]:
    return list(run.registry.select("optimizers.*.self").values())


def _trained_parameters(run: Trainer) -> dict[str, Tensor]:
    """Returns the parameters that training changes, keyed by a description for messages."""
    names = {parameter: f"layers.{name}" for name, parameter in run.registry["network.self"].named_parameters()}
    groups = [group for optimizer in _optimizers(run) for group in optimizer.param_groups]
    optimized = [parameter for group in groups for parameter in group["params"]]
    return {
        f"the parameter {names.get(each, f'number {position} of the optimizer')}": each
        for position, each in enumerate(optimized)
        if each.requires_grad and _is_dense(each)
    }


def _is_dense(tensor: Tensor) -> bool:
    """True if the tensor has ordinary values in memory: it is not sparse, lazy or on the meta device."""
    return tensor.layout is torch.strided and not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _fingerprints(run: Trainer) -> dict[str, str]:
    """Returns a fingerprint of each tensor that can learn. Zeros are left out, since any two runs may have them."""
    buffers = {f"the buffer layers.{name}": each for name, each in run.registry["network.self"].named_buffers()}
    tensors = _trained_parameters(run) | {name: each for name, each in buffers.items() if each.is_floating_point()}
    fingerprints = {}
    for name, tensor in tensors.items():
        if not _is_dense(tensor) or (name in buffers and tensor.numel() <= 1):
            continue
        if tensor.any():
            fingerprints[name] = f"{tuple(tensor.shape)} {fingerprint([tensor])}"
    return fingerprints


def make_and_detect_reuse(make: Callable[[], Trainer]) -> tuple[Trainer, bool]:
    """Returns the run that `make` gives, and whether it trains a parameter that was not seen to be created for it."""
    created: set[int] = set()
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, name, new: created.add(id(new))):
        run = make()
    return run, not created.issuperset(map(id, _trained_parameters(run).values()))


class SharedStateDetector:
    """Remembers what an experiment's runs have learnt in this process.

    Tensors are compared by value. So a network that is reset for each run passes, as does a frozen backbone, and
    a copy of a trained one does not.
    """

    def __init__(self) -> None:
        self._learnt: set[tuple[str, str]] = set()
        self._optimizer_states: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._hooks: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return SharedStateDetector, ()  # Another process starts with nothing remembered.

    def check(self, run: Trainer) -> None:
        """Refuses a newly made run that holds a part of an earlier one."""
        if self._learnt:
            for name, digest in _fingerprints(run).items():
                if (name, digest) in self._learnt:
                    raise SharedStateError(name)
        for optimizer in _optimizers(run):
            if self._optimizer_states.get(optimizer) is optimizer.state:  # `load_state_dict` gives it a new one.
                raise SharedStateError("one optimizer")
            self._optimizer_states[optimizer] = optimizer.state
        for hook in run.registry["hooks"].values():
            required = option(hook, "requires")
            if isinstance(hook, EarlyStop) or any(isinstance(each, Export) for each in required or ()):
                if hook in self._hooks:
                    raise SharedStateError(f"the hook {hook.name}")
                self._hooks.add(hook)

    @contextmanager
    def recording_changes(self, run: Trainer) -> Iterator[None]:
        """Remembers the tensors whose values change inside the block."""
        before = _fingerprints(run)
        try:
            yield
        finally:
            self._learnt |= _fingerprints(run).items() - before.items()

    def check_second_run(self, first: Trainer, make: Callable[[], Trainer]) -> Trainer:
        """Makes another run before any training, and refuses it if a change to the first run's weights reaches it."""
        with fork_rng():
            second = make()
            addresses = {each.data_ptr() for each in _trained_parameters(second).values()}
            for name, parameter in _trained_parameters(first).items():
                if parameter.data_ptr() in addresses and parameter.numel():
                    if not _is_reset_by(make, parameter.detach()):
                        raise SharedStateError(name)
                    break  # The function resets its network. Any part that it misses shows after the first run.
        return second


def _is_reset_by(make: Callable[[], Trainer], parameter: Tensor) -> bool:
    """Changes one element of the parameter, and returns whether `make` overwrites it. If not, the change is undone."""
    corner = (0,) * parameter.ndim
    original = parameter[corner].clone()
    marker = 2 * original.abs() + 1
    parameter[corner] = marker
    try:
        make()
    finally:
        is_reset = not bool(parameter[corner] == marker)
        if not is_reset:
            parameter[corner] = original
    return is_reset
