"""Runs a network and a loss on a batch, and turns the network's outputs into predictions."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.construction import instantiate
from trainer.core.containers import find_nested, main_output, map_tensors
from trainer.core.errors import UsageError
from trainer.core.labels import check_labels
from trainer.core.modules import preserve_buffers
from trainer.core.randomness import in_background_thread
from trainer.core.weight_snapshots import preserve_weights
from trainer.data.batching.batch import Batch
from trainer.native.tracing.trace import ignore_module
from trainer.networks.activations import eval_mode
from trainer.networks.forward_calls import LogitsFallback, call_network
from trainer.networks.label_counts import may_have_labels, with_label_count
from trainer.networks.language_models import LanguageModelSupport
from trainer.networks.loss_result import LossResult, parse_loss_result
from trainer.networks.losses import (
    class_axis,
    conform_targets,
    is_standard_loss,
    label_weights,
    mean_divisor,
    sample_weighted_loss,
    split_weights,
)
from trainer.networks.predicted_output import PredictedOutput
from trainer.networks.target_checks import (
    check_target_range,
    has_bounded_targets,
    has_value_per_row,
    without_broadcasting,
)

Link = Literal["softmax", "sigmoid", "exp", "rate", "none"]
_MODULE_FOR_FUNCTION: dict[Any, type[nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.nll_loss: nn.NLLLoss,
    functional.poisson_nll_loss: nn.PoissonNLLLoss,
}
_LINKS: dict[type, Link] = {nn.CrossEntropyLoss: "softmax", nn.BCEWithLogitsLoss: "sigmoid", nn.NLLLoss: "exp"}

_READ_THE_LOSS = (split_weights, conform_targets, sample_weighted_loss, label_weights)  # So a trace follows them.

# What this code remembers between calls changes none of the operations that it makes.
for _name in (
    "objective",
    "activations",
    "forward_calls",
    "label_counts",
    "language_models",
    "loss_result",
    "predicted_output",
    "target_checks",
):
    ignore_module(f"trainer.networks.{_name}")
for _name in ("containers", "function_modes"):
    ignore_module(f"trainer.core.{_name}")


class BatchLoss:
    """A loss that runs the network itself.

    `function(network, batch)` returns the loss; or the loss and the outputs that scorers see; or a mapping with
    `loss` and any of `outputs`, `targets`, `weight` and further numbers.
    """

    def __init__(self, function: Callable[[nn.Module, Any], Any]) -> None:
        self.function = function


class SelfSteppingLoss(BatchLoss):
    """A loss that runs the backward pass and the optimizers too, as under Lightning's manual optimization."""

    def __init__(self, function: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__(function)
        # This says whether the batch is its step's last. It is None while the loss is only being tried.
        self.is_last: bool | None = None
        self.squared_norm: float | None = None  # of the gradients that it has applied in this step


def apply_link(outputs: Any, link: str, axis: int = -1) -> Any:
    """Applies a link, such as softmax, to turn `outputs` or their main tensor into predictions."""
    if not isinstance(outputs, Tensor):
        outputs = main_output(outputs)
    if link == "none" or outputs is None:
        return outputs
    if outputs.dtype is not torch.float64:
        outputs = outputs.float()
    if link == "softmax":
        return outputs.softmax(axis)
    return outputs.sigmoid() if link == "sigmoid" else outputs.exp()


class Objective:
    """One interface to every form of loss: a built-in name, a module, a function or a `BatchLoss`."""

    def __init__(self, loss: Any, link: Link | None = None) -> None:
        if isinstance(loss, str):
            loss = instantiate("loss", {"type": loss}, None)
        if isinstance(loss, type) or not (callable(loss) or isinstance(loss, BatchLoss)):
            raise UsageError(f"loss = {loss!r} should be a name, a function or an instance, such as nn.MSELoss()")
        self.loss: Any = (
            _MODULE_FOR_FUNCTION[loss]() if inspect.isfunction(loss) and loss in _MODULE_FOR_FUNCTION else loss
        )
        self.link = _link_of(self.loss, link)
        self.class_axis = class_axis(self.loss)
        self.is_summed = _loss_option(self.function, "reduction", "mean") == "sum"
        self.ignore_index: int = _loss_option(self.loss, "ignore_index", -100)
        self.takes_labels = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss)
        # If this is true, `weight` always gives the number of rows in a batch.
        self.counts_rows = not is_standard_loss(self.loss)
        self.checks_targets = has_bounded_targets(self.loss)
        self._is_standard = is_standard_loss(self.loss)
        self._call_with_outputs = LogitsFallback()
        self._checks_broadcasting = True  # This ends when the user's loss has been seen not to broadcast its targets.
        self._language_models = LanguageModelSupport()
        self.predicted_output = PredictedOutput()
        self._takes_gradients = False  # This turns True when the loss is seen to call autograd itself.

    @property
    def function(self) -> Any:
        """Returns the callable that computes the loss, which for a `BatchLoss` is the one that it wraps."""
        return self.loss.function if isinstance(self.loss, BatchLoss) else self.loss

    def __call__(self, network: nn.Module, inputs: Any, targets: Any, counts_labels: bool = False) -> LossResult:
        """Runs the forward pass and the loss.

        With `counts_labels`, the result says how many labels a loss of the user's own has averaged over.
        """
        if self._is_standard or not self.predicted_output.is_wanted(network):
            result = self._run(network, inputs, targets, counts_labels)
            if self._is_standard and self.class_axis == -1 and getattr(result.outputs, "ndim", 0) > 3:
                self._note_class_axis(result, targets)
            return result
        result = self.predicted_output.watch(
            network, lambda: self._run(network, inputs, targets, counts_labels), self._has_classes
        )
        self._note_class_axis(
            result, inputs[-1] if targets is None and type(inputs) in (tuple, list) and inputs else targets
        )
        return result

    def recall(self, output: int | None, axis: int | None) -> None:
        """Takes over what passes had shown before a checkpoint, since the resumed run may make none."""
        self.predicted_output.saved = output
        if axis == 1 and not self._has_fixed_class_axis:
            self.class_axis = 1

    @property
    def _has_classes(self) -> bool:
        return self.link in ("softmax", "exp", "sigmoid")

    @property
    def _has_fixed_class_axis(self) -> bool:
        return self.takes_labels or hasattr(self.loss, "class_axis")

    def _note_class_axis(self, result: LossResult, targets: Any) -> None:
        """Takes axis 1 for the classes of a segmentation: if only that fits the labels, or if they are masks."""
        labels = targets if result.targets is None else result.targets
        outputs = main_output(result.outputs)
        if self._has_fixed_class_axis or outputs is None or not isinstance(labels, Tensor):
            return
        fits_second = outputs.ndim > 2 and labels.shape == outputs.shape[:1] + outputs.shape[2:]
        if fits_second and labels.shape != outputs.shape[:-1] and not labels.is_floating_point():
            self.class_axis = 1
        if outputs.ndim > 3 and labels.numel() == outputs.numel() and self._has_classes:
            _, channels, *_, height, width = outputs.shape
            if channels < width or height == width:
                self.class_axis = 1

    def _run(self, network: nn.Module, inputs: Any, targets: Any, counts_labels: bool) -> LossResult:
        language_models = self._language_models
        if isinstance(self.loss, BatchLoss):
            model = language_models.find_model(network)
            if model is None:
                return self._run_batch_loss(network, inputs, counts_labels)
            return language_models.loss_with_tokens(model, lambda: self._run_batch_loss(network, inputs, counts_labels))
        outputs = call_network(network, inputs)
        if counts_labels:
            return with_label_count(lambda: self.from_outputs(outputs, targets))
        if self.takes_labels and not isinstance(outputs, Tensor):
            result = self._next_token_loss(network, inputs, outputs, targets)
            if result is not None:
                return result
        return self.from_outputs(outputs, targets)

    def _next_token_loss(self, network: nn.Module, inputs: Any, outputs: Any, targets: Any) -> LossResult | None:
        """Returns the loss on shifted labels if the network is a causal language model that needs that, else None."""
        model = self._language_models.find_model(network)
        if model is None:
            return None
        shifted = self._language_models.shift_for_next_token(model, inputs, main_output(outputs), targets)
        if shifted is None:
            return None
        logits, labels = shifted
        result = self.from_outputs(logits, labels)
        result.targets = labels
        result.weight = self.weight(Batch(inputs, labels, len(labels)))
        return result

    def may_count_labels(self, inputs: Any, targets: Any) -> bool:
        """Returns whether the loss is the user's own, and its mean may be over other things than the batch's rows."""
        return not (self._is_standard or self.takes_labels or self.is_summed) and may_have_labels([inputs, targets])

    def _run_batch_loss(self, network: nn.Module, batch: Any, counts_labels: bool = False) -> LossResult:
        if counts_labels:
            return with_label_count(lambda: self._run_batch_loss(network, batch))
        if self._checks_broadcasting and torch.is_grad_enabled():  # Only gradients tell the outputs from the data.
            given = self._with_broadcast_check(lambda: self.loss.function(network, batch), None, batch)
        else:
            given = self.loss.function(network, batch)
        if isinstance(given, tuple) and len(given) == 2:
            loss, outputs = given
            return parse_loss_result(loss, outputs)
        return parse_loss_result(given)

    def evaluate(self, network: nn.Module, inputs: Any, targets: Any) -> LossResult:
        """Computes the loss without gradients, unless the loss itself takes some, as a gradient penalty does."""
        try:
            with torch.set_grad_enabled(self._takes_gradients):
                result = self(network, inputs, targets, self.may_count_labels(inputs, targets))
        except RuntimeError as error:
            if self._takes_gradients or "require grad" not in str(error):
                raise
            self._takes_gradients = True
            return self.evaluate(network, inputs, targets)
        if self._takes_gradients:
            result.loss = result.loss.detach()
            result.outputs = map_tensors(Tensor.detach, result.outputs)
        return result

    def from_outputs(self, outputs: Any, targets: Any) -> LossResult:
        """Computes the loss from outputs that the network has already produced."""
        weights = None
        if self._is_standard:
            targets, weights = split_weights(self.loss, targets)
            self._check_range(targets)
            value = self._run_standard_loss(outputs, targets, weights)
        else:
            self._check_range(targets)
            value = self._call_with_outputs(lambda given: self._run_custom_loss(given, targets), outputs)
        if hasattr(outputs, "logits") and (self._is_standard or self._call_with_outputs.takes_logits):
            result = parse_loss_result(value, outputs.logits, full_output=outputs)
        else:
            result = parse_loss_result(value, outputs)
        if weights is not None:
            result.targets = targets  # Scorers get the targets without the samples' weights.
        return result

    def _run_standard_loss(self, outputs: Any, targets: Any, weights: Tensor | None) -> Any:
        if not isinstance(outputs, Tensor):
            outputs = main_output(outputs)
        targets = conform_targets(self.loss, outputs, targets)
        try:
            if weights is None:
                return self.loss(outputs, targets)
            return sample_weighted_loss(self.loss, outputs, targets, weights)
        except IndexError:
            if self.takes_labels:  # This message says how to mend the label, and torch's does not.
                check_labels(targets, outputs.shape[self.class_axis], self.ignore_index)
            raise

    def _run_custom_loss(self, outputs: Any, targets: Any) -> Any:
        if self._checks_broadcasting:
            return self._with_broadcast_check(lambda: self.loss(outputs, targets), outputs, targets)
        return self.loss(outputs, targets)

    def _with_broadcast_check(self, loss: Callable[[], Any], outputs: Any, data: Any) -> Any:
        """Returns `loss()`, and raises if it broadcasts `outputs` against `data`. One passed check is enough."""
        if torch.compiler.is_compiling():
            return loss()
        result = without_broadcasting(loss, outputs, data) if has_value_per_row(data) else loss()
        # A batch of one row cannot show a broadcast, so the next batch is then checked too.
        first = next(find_nested(data, Tensor, depth=3), None)
        self._checks_broadcasting = first is not None and first.shape[:1] == (1,)
        return result

    def _check_range(self, targets: Any) -> None:
        if self.checks_targets and getattr(targets, "is_cpu", False) and not torch.compiler.is_compiling():
            check_target_range(self.loss, targets)

    def weight(self, batch: Batch) -> Any:
        """Returns what the batch's mean loss was divided by, up to a factor that all batches share."""
        targets, weights = split_weights(self.loss, batch.targets)
        if not (self._is_standard and batch.rows and isinstance(targets, Tensor)) or self.is_summed:
            return batch.rows
        return mean_divisor(self.loss, targets, weights)

    def roots(self, network: Any) -> dict[str, Any]:
        """Returns, by the names that messages use, the objects from which all the user's code of a pass starts."""
        loss = self.function
        model = self._language_models.find_model(network)  # It gets a hook during the pass.
        return {"the network": network, "the loss": loss, "the language model": model, "our functions": _READ_THE_LOSS}

    def modules(self) -> list[nn.Module]:
        """Returns whichever of the loss itself and a `BatchLoss`'s function are modules."""
        return [each for each in (self.loss, getattr(self.loss, "function", None)) if isinstance(each, nn.Module)]

    def held_modules(self) -> list[nn.Module]:
        """Returns the modules that the user's loss is or refers to, such as a teacher in a global variable."""
        if self._is_standard:
            return []
        function = self.function
        held = [function, getattr(function, "__self__", None)]
        if isinstance(function, functools.partial):
            held += [*function.args, *function.keywords.values()]
            function = function.func
        if inspect.isfunction(function):
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    held.append(cell.cell_contents)
            held += map(function.__globals__.get, function.__code__.co_names)
        elif not isinstance(function, nn.Module):
            held += getattr(function, "__dict__", {}).values()
        return [each for each in held if isinstance(each, nn.Module)]

    def preserving_buffers(self) -> AbstractContextManager[None]:
        """Returns a context in which calls leave the buffers of the loss, such as running statistics, unchanged."""
        # A background thread must not swap the buffers, because training is using them.
        if self._is_standard or in_background_thread():
            return nullcontext()
        return preserve_buffers(*self.modules())


@contextmanager
def inspecting(network: nn.Module, objectives: Iterable[Objective]) -> Iterator[None]:
    """Has the network in evaluation mode, and undoes what the block does to its weights and to those of the losses."""
    with ExitStack() as stack:
        held = []
        for objective in objectives:
            stack.enter_context(objective.preserving_buffers())
            held += [] if in_background_thread() else objective.held_modules()  # There, training is using them.
        with preserve_weights(network, *held), eval_mode(network):
            yield


def _link_of(loss: Any, given: str | None) -> str:
    """Returns the link that was given, or else the loss's own `link`, or else the usual one for its type."""
    if isinstance(loss, nn.PoissonNLLLoss) or getattr(loss, "func", None) is functional.poisson_nll_loss:
        takes_logarithms = _loss_option(loss, "log_input", True)
        if given in ("exp", "rate") and not takes_logarithms:
            raise UsageError(f'with log_input = false the outputs are the counts already; leave link = "{given}" out')
        if given in (None, "exp"):
            return "rate" if takes_logarithms else "none"
    usual = next((name for kind, name in _LINKS.items() if isinstance(loss, kind)), "none")
    link: str = given or getattr(loss, "link", usual)
    if link not in get_args(Link):
        raise UsageError(f"link = {link!r} should be softmax, sigmoid, exp, rate or none")
    return link


def _loss_option(loss: Any, name: str, default: Any) -> Any:
    """Returns an option such as `reduction`, from a module's attributes or a `functools.partial`'s keywords."""
    found = loss.keywords.get(name, default) if isinstance(loss, functools.partial) else getattr(loss, name, default)
    return found if isinstance(found, type(default)) else default
