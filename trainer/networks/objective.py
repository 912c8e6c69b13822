"""How a network and a loss turn a batch into outputs, a number and predictions."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.construction import instantiate
from trainer.core.containers import inside, main_output, map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import buffers_kept
from trainer.core.randomness import BackgroundThread
from trainer.data.batches import Batch
from trainer.networks.calling import WholeOrLogits, call
from trainer.networks.label_counts import has_several_labels, with_label_count
from trainer.networks.language_models import LanguageModels
from trainer.networks.losses import apart, class_axis, conformed_targets, is_known, weight_of, weighted
from trainer.networks.mistakes import check_target_range, has_bounded_targets, has_value_per_row, without_broadcasting
from trainer.networks.results import Result, result_of

Link = Literal["softmax", "sigmoid", "exp", "rate", "none"]
_AS_MODULES: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.nll_loss: nn.NLLLoss,
    functional.poisson_nll_loss: nn.PoissonNLLLoss,
}
_LINKS: dict[type, Link] = {nn.CrossEntropyLoss: "softmax", nn.BCEWithLogitsLoss: "sigmoid", nn.NLLLoss: "exp"}


class BatchLoss:
    """A loss that runs the network itself.

    `function(network, batch)` returns the loss; or the loss and the outputs that scorers see; or a mapping with
    `loss` and any of `outputs`, `targets`, `weight` and further numbers.
    """

    def __init__(self, function: Callable[[nn.Module, Any], Any]) -> None:
        self.function = function


def linked(outputs: Any, link: str, axis: int = -1) -> Any:
    """The predictions that `outputs`, or the first tensor among them, stand for."""
    outputs = outputs if isinstance(outputs, Tensor) else main_output(outputs)
    if link == "none" or outputs is None:
        return outputs
    outputs = outputs if outputs.dtype is torch.float64 else outputs.float()
    if link == "softmax":
        return outputs.softmax(axis)
    return outputs.sigmoid() if link == "sigmoid" else outputs.exp()


class Objective:
    def __init__(self, loss: Any, link: Link | None = None) -> None:
        loss = instantiate("loss", {"type": loss}, None) if isinstance(loss, str) else loss
        if isinstance(loss, type) or not (callable(loss) or isinstance(loss, BatchLoss)):
            raise UsageError(f"loss = {loss!r} should be a name, a function or an instance, such as nn.MSELoss()")
        self.loss: Any = _AS_MODULES[loss]() if inspect.isfunction(loss) and loss in _AS_MODULES else loss
        self.link = _link_of(self.loss, link)
        self.class_axis = class_axis(self.loss)
        self.is_summed = _setting(self.loss, "reduction", "mean") == "sum"
        self.ignore_index: int = _setting(self.loss, "ignore_index", -100)
        self.takes_labels = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss)
        self.counts_rows = not is_known(self.loss)  # whether `weight` is always a training batch's rows
        self.checks_targets = has_bounded_targets(self.loss)
        self._is_known, self._give = is_known(self.loss), WholeOrLogits()
        self._checks_shapes = True  # until the user's loss has been seen not to broadcast its targets
        self._language, self._takes_gradients = LanguageModels(), False

    def __call__(self, network: nn.Module, inputs: Any, targets: Any, counts_labels: bool = False) -> Result:
        """With `counts_labels`, the result says how many labels a loss of the user's own has averaged over."""
        if isinstance(self.loss, BatchLoss):
            if (model := self._language.model_in(network)) is not None:
                return self._language.watching(model, lambda: self._of_batch(network, inputs, counts_labels))
            return self._of_batch(network, inputs, counts_labels)
        outputs = call(network, inputs)
        if counts_labels:
            return with_label_count(lambda: self.of_outputs(outputs, targets))
        model = self._language.model_in(network) if self.takes_labels and not isinstance(outputs, Tensor) else None
        if model is not None and (pair := self._language.next_tokens(model, inputs, main_output(outputs), targets)):
            result = self.of_outputs(*pair)
            result.targets, result.weight = pair[1], self.weight(Batch(inputs, pair[1], len(pair[1])))
            return result
        return self.of_outputs(outputs, targets)

    def may_count_labels(self, inputs: Any, targets: Any) -> bool:
        """Whether the loss is the user's own, and its mean may be over more than the batch's rows."""
        return not (self._is_known or self.takes_labels or self.is_summed) and has_several_labels([inputs, targets])

    def _of_batch(self, network: nn.Module, batch: Any, counts_labels: bool = False) -> Result:
        if counts_labels:
            return with_label_count(lambda: self._of_batch(network, batch))
        if self._checks_shapes and torch.is_grad_enabled():  # only gradients tell the outputs from the data here
            given = self._checking_shapes(lambda: self.loss.function(network, batch), None, batch)
        else:
            given = self.loss.function(network, batch)
        return result_of(*given) if isinstance(given, tuple) and len(given) == 2 else result_of(given)

    def observe(self, network: nn.Module, inputs: Any, targets: Any) -> Result:
        """Without gradients, unless the loss itself takes some, as a gradient penalty does."""
        try:
            with torch.set_grad_enabled(self._takes_gradients):
                result = self(network, inputs, targets, self.may_count_labels(inputs, targets))
        except RuntimeError as error:
            if self._takes_gradients or "require grad" not in str(error):
                raise
            self._takes_gradients = True
            return self.observe(network, inputs, targets)
        if self._takes_gradients:
            result.loss, result.outputs = result.loss.detach(), map_tensors(Tensor.detach, result.outputs)
        return result

    def of_outputs(self, outputs: Any, targets: Any) -> Result:
        whole, loss, weights = outputs, self.loss, None
        if self._is_known:
            outputs = outputs if isinstance(outputs, Tensor) else main_output(outputs)
            targets, weights = apart(loss, targets)
            self._check_range(targets)
            conformed = conformed_targets(loss, outputs, targets)
            value = loss(outputs, conformed) if weights is None else weighted(loss, outputs, conformed, weights)
        else:
            self._check_range(targets)
            value = self._give(lambda given: self._own_loss(given, targets), outputs)
        is_logits = hasattr(whole, "logits") and (self._is_known or self._give.takes_logits)
        result = result_of(value, whole.logits if is_logits else whole, whole if is_logits else None)
        if weights is not None:
            result.targets = targets
        return result

    def _own_loss(self, outputs: Any, targets: Any) -> Any:
        if self._checks_shapes:
            return self._checking_shapes(lambda: self.loss(outputs, targets), outputs, targets)
        return self.loss(outputs, targets)

    def _checking_shapes(self, loss: Callable[[], Any], outputs: Any, data: Any) -> Any:
        if torch.compiler.is_compiling():
            return loss()
        result = without_broadcasting(loss, outputs, data) if has_value_per_row(data) else loss()
        # A batch of one row cannot show it.
        self._checks_shapes = any(tensor.shape[:1] == (1,) for tensor in itertools.islice(inside(data, Tensor, 3), 1))
        return result

    def _check_range(self, targets: Any) -> None:
        if self.checks_targets and getattr(targets, "is_cpu", False) and not torch.compiler.is_compiling():
            check_target_range(self.loss, targets)

    def weight(self, batch: Batch) -> Any:
        """What the batch's mean loss was divided by, up to a factor that all batches share."""
        targets, weights = apart(self.loss, batch.targets)
        if not (self._is_known and batch.rows and isinstance(targets, Tensor)) or self.is_summed:
            return batch.rows
        return weight_of(self.loss, targets, weights)

    def modules(self) -> list[nn.Module]:
        """The loss itself or a `BatchLoss`'s function, if that is a module."""
        return [each for each in (self.loss, getattr(self.loss, "function", None)) if isinstance(each, nn.Module)]

    def observing(self) -> AbstractContextManager[None]:
        """Calls made inside leave no trace in the buffers of a loss that keeps running statistics."""
        is_background = isinstance(threading.current_thread(), BackgroundThread)  # training is using them
        return buffers_kept(*([] if self._is_known or is_background else self.modules()))


def _link_of(loss: Any, given: str | None) -> str:
    if isinstance(loss, nn.PoissonNLLLoss) or getattr(loss, "func", None) is functional.poisson_nll_loss:
        takes_logarithms = _setting(loss, "log_input", True)
        if given in ("exp", "rate") and not takes_logarithms:
            raise UsageError(f'with log_input = false the outputs are the counts already; leave link = "{given}" out')
        if given in (None, "exp"):
            return "rate" if takes_logarithms else "none"
    usual = next((name for kind, name in _LINKS.items() if isinstance(loss, kind)), "none")
    link: str = given or getattr(loss, "link", usual)
    if link not in get_args(Link):
        raise UsageError(f"link = {link!r} should be softmax, sigmoid, exp, rate or none")
    return link


def _setting(loss: Any, name: str, default: Any) -> Any:
    """Of a module, or of a function that `functools.partial` has given it."""
    found = loss.keywords.get(name, default) if isinstance(loss, functools.partial) else getattr(loss, name, default)
    return found if isinstance(found, type(default)) else default
