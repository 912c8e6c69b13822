"""Reads the tokens behind a Hugging Face model's loss, without importing that library."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.core.log import logger
from trainer.native.recording.recorder import unrecorded
from trainer.networks.loss_result import LossResult

_IGNORE_INDEX = -100


def _is_hugging_face(module: nn.Module) -> bool:
    names = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(module).__mro__}
    return not names.isdisjoint(("transformers.PreTrainedModel", "peft.PeftModel"))


def _is_causal(model: nn.Module) -> bool:
    names = (kind.__name__ for module in model.modules() if _is_hugging_face(module) for kind in type(module).__mro__)
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _shifted(logits: Tensor, labels: Tensor, shift: bool) -> tuple[Tensor, Tensor]:
    """Returns logits and labels in which, with `shift`, each position is paired with the next position's label."""
    return (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)


class LanguageModelSupport:
    """Finds a Hugging Face model in a network, and lines up its logits with its labels for one loss."""

    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
        # This is True if each position predicts the next one's label, and None until that is known.
        self._shifts_labels: bool | None = None

    def find_model(self, network: Any) -> nn.Module | None:
        """Returns the first Hugging Face model among the network's modules, if there is one."""
        if not isinstance(network, nn.Module):
            return None
        with unrecorded():
            if network not in self._paths:
                paths = (path for path, module in network.named_modules() if _is_hugging_face(module))
                self._paths[network] = next(paths, None)
            path = self._paths[network]
        return None if path is None else network.get_submodule(path)

    def loss_with_tokens(self, model: nn.Module, compute: Callable[[], LossResult]) -> LossResult:
        """Returns `compute()`. If its loss is the model's own, the logits, labels and token count are added."""
        calls: list[tuple[Any, Any]] = []

        def record_call(_module: nn.Module, _args: Any, kwargs: Any, output: Any) -> None:
            calls.append((kwargs, output))

        handle = model.register_forward_hook(record_call, with_kwargs=True)
        try:
            result = compute()
        finally:
            handle.remove()
        for kwargs, output in calls:
            if getattr(output, "loss", None) is result.loss:
                self._add_tokens(result, model, getattr(output, "logits", None), kwargs.get("labels"))
        return result

    def _add_tokens(self, result: LossResult, model: nn.Module, logits: Any, labels: Any) -> None:
        """Fills in the outputs, targets and weight of `result`, where the user's function has not given them."""
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
            return
        has_model_outputs = result.outputs is None or result.outputs is logits
        if labels.ndim == 2 and logits.shape[:-1] == labels.shape and not labels.is_floating_point():
            with unrecorded():
                if self._shifts_labels is None and not result.loss.isnan():
                    self._shifts_labels = self._infer_shift(model, result.loss, logits, labels)
                shift = _is_causal(model) if self._shifts_labels is None else self._shifts_labels
            logits, labels = _shifted(logits, labels, shift)
            if result.weight is None:
                result.weight = (labels != _IGNORE_INDEX).sum()
        if has_model_outputs and result.targets is None:
            result.outputs = logits
            result.targets = labels

    @staticmethod
    def _infer_shift(model: nn.Module, loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
        """Returns whether the model shifts its labels, by recomputing its loss both ways. Class names may not say."""

        def reproduces_loss(shift: bool) -> bool:
            scores, targets = _shifted(logits.detach(), labels, shift)
            recomputed = functional.cross_entropy(scores.flatten(0, 1).float(), targets.flatten())
            error = float((recomputed - loss.detach()).abs())
            return error <= 1e-5 * float(loss.detach())

        matching = [shift for shift in (True, False) if reproduces_loss(shift)]
        return matching[0] if len(matching) == 1 else _is_causal(model)

    def shift_for_next_token(
        self, model: nn.Module, inputs: Any, logits: Any, labels: Any
    ) -> tuple[Tensor, Tensor] | None:
        """Returns shifted logits and labels if a causal model's labels are its own input tokens, or else None.

        A plain cross-entropy would otherwise teach each position to repeat the token that it was given.
        """
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
        if self._shifts_labels is None:
            with unrecorded():
                are_alike = isinstance(tokens, Tensor) and isinstance(labels, Tensor) and tokens.shape == labels.shape
                self._shifts_labels = (
                    are_alike and _is_causal(model) and bool(((labels == tokens) | (labels < 0)).all())
                )
                if self._shifts_labels:
                    logger.info("the labels are the input's own tokens, so each position learns the next one's")
        return _shifted(logits, labels, True) if self._shifts_labels else None
