"""Reads and changes layers' outputs during a forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.patterns import parse


def layers_matching(network: nn.Module, patterns: Iterable[str]) -> dict[str, nn.Module]:
    """Returns, by name, the layers whose registry key `activations.<name>` matches one of the patterns."""
    parsed = [parse("activations.**" if text == "activations" else text) for text in patterns]
    if not parsed:
        return {}

    def is_wanted(name: str) -> bool:
        key = f"activations.{name}"
        return any(pattern.matches(key) or pattern.matches(f"{key}.self") for pattern in parsed)

    return {name: module for name, module in network.named_modules(remove_duplicate=False) if name and is_wanted(name)}


def layer_named(network: nn.Module, name: str) -> nn.Module:
    """Returns the submodule called `name`, which may start with `layers.` or `activations.`."""
    layers: dict[str, nn.Module] = {key: module for key, module in network.named_modules(remove_duplicate=False) if key}
    short = name if name in layers else name.removeprefix("activations.").removeprefix("layers.")
    if short not in layers:
        raise UsageError(f"the network has no layer {short!r}; {suggestion(short, layers)}")
    return layers[short]


@contextmanager
def output_hooks(layers: dict[str, nn.Module], hook: Callable[[str, Any], Any]) -> Iterator[None]:
    """Calls `hook(name, output)` after each layer's forward pass. A result other than None replaces the output."""
    with ExitStack() as stack:
        for name, module in layers.items():
            handle = module.register_forward_hook(lambda _module, _inputs, output, name=name: hook(name, output))
            stack.enter_context(handle)
        yield


@contextmanager
def capture_outputs(layers: dict[str, nn.Module], captured: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Has each forward pass put copies of the layers' outputs in `captured`, which it yields."""

    def capture(name: str, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            captured[name] = tensor.clone()  # The next layer may work in place.

    with output_hooks(layers, capture):
        yield captured


def capture_activations(network: nn.Module, patterns: Iterable[str]) -> AbstractContextManager[dict[str, Tensor]]:
    """Yields a dict that each forward pass fills with copies of the outputs of the layers that match `patterns`."""
    return capture_outputs(layers_matching(network, patterns), {})


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Puts the network in evaluation mode, and restores each submodule's own mode on exit."""
    modes = [(module, module.training) for module in network.modules()]
    was_training = network.training
    try:
        network.eval()
        yield
    finally:
        if was_training:
            network.train()  # A layer may undo in `train` what it has done in `eval`, such as folding in an adapter.
        for module, mode in modes:
            module.training = mode
