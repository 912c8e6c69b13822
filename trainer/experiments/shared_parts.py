"""Refuses a fold or a trial that would go on from what another has learnt."""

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


class SharedPartError(UsageError):
    """It is a mistake in how all the runs are made, so a sweep does not count it as one trial's failure."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"the runs share {part}, so each would go on from what the one before has learnt, and the scores would be "
            "wrong; build it inside the function that makes the run, or use copy.deepcopy of an untrained one there"
        )

    def __reduce__(self) -> Any:
        return UsageError, self.args


def _optimizers(run: Trainer) -> list[torch.optim.Optimizer]:
    return list(run.registry.select("optimizers.*.self").values())


def _parameters(run: Trainer) -> dict[str, Tensor]:
    """Returns those that training changes, by a description for messages."""
    names = {parameter: f"layers.{name}" for name, parameter in run.registry["network.self"].named_parameters()}
    optimized = [each for optimizer in _optimizers(run) for group in optimizer.param_groups for each in group["params"]]
    return {
        f"the parameter {names.get(each, f'number {position} of the optimizer')}": each
        for position, each in enumerate(optimized)
        if each.requires_grad and _is_plain(each)
    }


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _fingerprints(run: Trainer) -> dict[str, str]:
    """Returns a checksum of each tensor that can learn. Zeros are left out, since any two runs may have them."""
    buffers = {f"the buffer layers.{name}": each for name, each in run.registry["network.self"].named_buffers()}
    tensors = _parameters(run) | {name: each for name, each in buffers.items() if each.is_floating_point()}
    return {
        name: f"{tuple(each.shape)} {fingerprint([each])}"
        for name, each in tensors.items()
        if _is_plain(each) and (name not in buffers or each.numel() > 1) and each.any()
    }


def make_and_doubt(make: Callable[[], Trainer]) -> tuple[Trainer, bool]:
    """Returns the run that `make` gives, and whether it trains a parameter that was not seen to be created for it."""
    created: set[int] = set()
    with nn.modules.module.register_module_parameter_registration_hook(lambda _, name, new: created.add(id(new))):
        run = make()
    return run, not created.issuperset(map(id, _parameters(run).values()))


class SharedParts:
    """Remembers what an experiment's runs have learnt in this process.

    Tensors are compared by value. So a network that is reset for each run passes, as does a frozen backbone, and
    a copy of a trained one does not.
    """

    def __init__(self) -> None:
        self._learnt: set[tuple[str, str]] = set()
        self._optimizer_states: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._hooks: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return SharedParts, ()

    def check(self, run: Trainer) -> None:
        """Refuses a newly made run that holds a part of an earlier one."""
        for name, value in _fingerprints(run).items() if self._learnt else ():
            if (name, value) in self._learnt:
                raise SharedPartError(name)
        for optimizer in _optimizers(run):
            if self._optimizer_states.get(optimizer) is optimizer.state:  # `load_state_dict` gives it a new one.
                raise SharedPartError("one optimizer")
            self._optimizer_states[optimizer] = optimizer.state
        for hook in run.registry["hooks"].values():
            helpers = option(hook, "requires")
            if isinstance(hook, EarlyStop) or any(isinstance(each, Export) for each in helpers or ()):
                if hook in self._hooks:
                    raise SharedPartError(f"the hook {hook.name}")
                self._hooks.add(hook)

    @contextmanager
    def watching(self, run: Trainer) -> Iterator[None]:
        """Notes the tensors that change inside."""
        before = _fingerprints(run)
        try:
            yield
        finally:
            self._learnt |= _fingerprints(run).items() - before.items()

    def try_out(self, first: Trainer, make: Callable[[], Trainer]) -> Trainer:
        """Makes another run before any training, and refuses it if a change to the first run's weights reaches it."""
        with fork_rng():
            second = make()
            places = {each.data_ptr() for each in _parameters(second).values()}
            shared = {name: each for name, each in _parameters(first).items() if each.data_ptr() in places}
            for name, parameter in ((name, each.detach()) for name, each in shared.items() if each.numel()):
                corner = (0,) * parameter.ndim
                value = parameter[corner].clone()
                parameter[corner] = mark = 2 * value.abs() + 1
                try:
                    make()
                finally:
                    if is_kept := bool(parameter[corner] == mark):
                        parameter[corner] = value
                if is_kept:
                    raise SharedPartError(name)
                break  # The function resets its network. Any part that it misses shows after the first run.
        return second
