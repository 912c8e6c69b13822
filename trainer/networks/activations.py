"""Reads and changes layers' outputs during a forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.patterns import parse


def layers_matching(network: nn.Module, patterns: Iterable[str]) -> dict[str, nn.Module]:
    """The layers whose `activations.<name>` one of the patterns asks for."""
    parsed = [parse(text + ".**" if text == "activations" else text) for text in patterns]
    return {
        name: module
        for name, module in (network.named_modules(remove_duplicate=False) if parsed else ())
        if name and any(p.matches(f"activations.{name}{end}") for p in parsed for end in ("", ".self"))
    }


def layer_named(network: nn.Module, name: str) -> nn.Module:
    """`name` may start with `layers.` or `activations.`."""
    layers: dict[str, nn.Module] = {key: module for key, module in network.named_modules(remove_duplicate=False) if key}
    short = name if name in layers else name.removeprefix("activations.").removeprefix("layers.")
    if short not in layers:
        raise UsageError(f"the network has no layer {short!r}; {suggestion(short, layers)}")
    return layers[short]


@contextmanager
def tapping(layers: dict[str, nn.Module], tap: Callable[[str, Any], Any]) -> Iterator[None]:
    """Calls `tap(name, output)` for each. A result other than None replaces the output."""
    with ExitStack() as stack:
        for name, module in layers.items():
            stack.enter_context(module.register_forward_hook(lambda _, __, out, name=name: tap(name, out)))
        yield


@contextmanager
def capturing(network: nn.Module, patterns: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    kept: dict[str, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            kept[name] = tensor.clone()  # the next layer may work in place

    with tapping(layers_matching(network, patterns), keep):
        yield kept


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has its own mode back."""
    modes = [(module, module.training) for module in network.modules()]
    try:
        network.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
