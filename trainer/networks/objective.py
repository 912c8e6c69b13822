"""How a network and a loss turn a batch into outputs, a number and predictions."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.errors import UsageError
from trainer.data.batches import Batch
from trainer.networks.activations import main_output
from trainer.networks.losses import class_axis, conformed_targets, is_known

Link = Literal["softmax", "sigmoid", "exp", "none"]
_AS_MODULES: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.nll_loss: nn.NLLLoss,
}
_LINKS: dict[type, Link] = {nn.CrossEntropyLoss: "softmax", nn.BCEWithLogitsLoss: "sigmoid", nn.NLLLoss: "exp"}


class BatchLoss:
    """A loss that runs the network itself.

    `function(network, batch)` returns the loss, or the loss and the outputs that scorers see.
    """

    def __init__(self, function: Callable[[nn.Module, Any], Any]) -> None:
        self.function = function


def linked(outputs: Any, link: str, axis: int = -1) -> Any:
    """The predictions that `outputs`, or the first tensor among them, stand for."""
    outputs = outputs if isinstance(outputs, Tensor) else main_output(outputs)
    if link == "none" or outputs is None:
        return outputs
    outputs = outputs if outputs.dtype is torch.float64 else outputs.float()
    return outputs.softmax(axis) if link == "softmax" else getattr(torch, link)(outputs)


def call(network: nn.Module, inputs: Any) -> Any:
    """A tuple of inputs is passed as arguments, and a dict as keyword arguments."""
    if isinstance(inputs, Tensor):
        outputs = network(inputs)
    elif isinstance(inputs, Mapping):
        outputs = network(**inputs)
    else:
        outputs = network(*inputs) if isinstance(inputs, tuple | list) else network(inputs)
    return outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", outputs)


class Objective:
    def __init__(self, loss: Any, link: Link | None = None) -> None:
        if isinstance(loss, type) or not (callable(loss) or isinstance(loss, BatchLoss)):
            raise UsageError(f"loss = {loss!r} should be a function or an instance, such as nn.MSELoss()")
        self.loss: Any = _AS_MODULES[loss]() if isinstance(loss, type(call)) and loss in _AS_MODULES else loss
        usual = next((name for kind, name in _LINKS.items() if isinstance(self.loss, kind)), "none")
        self.link: str = link or getattr(self.loss, "link", usual)
        if self.link not in (*_LINKS.values(), "none"):
            raise UsageError(f"link = {self.link!r} should be softmax, sigmoid, exp or none")
        self.class_axis = class_axis(self.loss)
        self.is_summed = getattr(self.loss, "reduction", "mean") == "sum"
        self.takes_labels = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss)
        self.counts_rows = not self.takes_labels  # whether `weight` is always a batch's rows

    def __call__(self, network: nn.Module, inputs: Any, targets: Any) -> tuple[Any, Tensor]:
        if isinstance(self.loss, BatchLoss):
            result = self.loss.function(network, inputs)
            loss, outputs = result if isinstance(result, tuple) else (result, None)
            return outputs, _scalar(loss)
        outputs = call(network, inputs)
        return outputs, self.of_outputs(outputs, targets)

    def of_outputs(self, outputs: Any, targets: Any) -> Tensor:
        if not isinstance(outputs, Tensor) and is_known(self.loss):
            outputs = main_output(outputs)
        return _scalar(self.loss(outputs, conformed_targets(self.loss, outputs, targets)))

    def weight(self, batch: Batch) -> Any:
        """What the batch's mean loss was divided by, up to a factor that all batches share."""
        labels = batch.targets
        if not (self.takes_labels and batch.rows and isinstance(labels, Tensor)) or self.is_summed:
            return batch.rows
        if labels.is_floating_point() and labels.ndim > 1 and labels.shape[-1] > 1:
            return labels.numel()
        counted = labels != self.loss.ignore_index
        if self.loss.weight is None:
            return counted.sum()
        return (self.loss.weight[labels.long() * counted] * counted).sum()


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UsageError(f"the loss must be a tensor of one number, not {found}; take its mean")
    return loss
