"""Reads the tokens behind a Hugging Face model's loss, without importing that library."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.core.log import logger
from trainer.networks.results import Result

_IGNORED = -100


def _is_theirs(module: nn.Module) -> bool:
    names = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(module).__mro__}
    return not names.isdisjoint(("transformers.PreTrainedModel", "peft.PeftModel"))


def _is_causal(model: nn.Module) -> bool:
    names = (kind.__name__ for module in model.modules() if _is_theirs(module) for kind in type(module).__mro__)
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _shifted(logits: Tensor, labels: Tensor, shift: bool) -> tuple[Tensor, Tensor]:
    return (logits[:, :-1], labels[:, 1:]) if shift else (logits, labels)


class LanguageModels:
    def __init__(self) -> None:
        self._paths: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
        self._shifts: bool | None = None  # whether each position predicts the next one's label

    def model_in(self, network: Any) -> nn.Module | None:
        if not isinstance(network, nn.Module):
            return None
        if network not in self._paths:
            self._paths[network] = next((path for path, module in network.named_modules() if _is_theirs(module)), None)
        return None if (path := self._paths[network]) is None else network.get_submodule(path)

    def watching(self, model: nn.Module, compute: Callable[[], Result]) -> Result:
        """If the loss is the model's own, it gets the logits, labels and count of tokens that went into it."""
        calls: list[tuple[Any, Any]] = []
        handle = model.register_forward_hook(lambda _, __, named, out: calls.append((named, out)), with_kwargs=True)
        try:
            result = compute()
        finally:
            handle.remove()
        for named, output in calls:
            if getattr(output, "loss", None) is result.loss:
                self._complete(result, model, getattr(output, "logits", None), named.get("labels"))
        return result

    def _complete(self, result: Result, model: nn.Module, logits: Any, labels: Any) -> None:
        if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
            return
        is_whole = result.outputs is None or result.outputs is logits
        if labels.ndim == 2 and logits.shape[:-1] == labels.shape and not labels.is_floating_point():
            if self._shifts is None and not result.loss.isnan():
                self._shifts = self._find_shift(model, result.loss, logits, labels)
            logits, labels = _shifted(logits, labels, _is_causal(model) if self._shifts is None else self._shifts)
            result.weight = (labels != _IGNORED).sum() if result.weight is None else result.weight
        if is_whole and result.targets is None:
            result.outputs, result.targets = logits, labels

    @staticmethod
    def _find_shift(model: nn.Module, loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
        """Class names do not always say, so it is the reading that gives the model's loss."""

        def gap(shift: bool) -> float:
            scores, wanted = _shifted(logits.detach(), labels, shift)
            return float(
                (functional.cross_entropy(scores.flatten(0, 1).float(), wanted.flatten()) - loss.detach()).abs()
            )

        matching = [shift for shift in (True, False) if gap(shift) <= 1e-5 * float(loss.detach())]
        return matching[0] if len(matching) == 1 else _is_causal(model)

    def next_tokens(self, model: nn.Module, inputs: Any, logits: Any, labels: Any) -> tuple[Tensor, Tensor] | None:
        """For a plain cross-entropy: a causal model's labels that are its inputs again are for the position before."""
        tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else inputs
        if self._shifts is None:
            are_alike = isinstance(tokens, Tensor) and isinstance(labels, Tensor) and tokens.shape == labels.shape
            self._shifts = are_alike and _is_causal(model) and bool(((labels == tokens) | (labels < 0)).all())
            if self._shifts:
                logger.info("the labels are the input's own tokens, so each position learns the next one's")
        return _shifted(logits, labels, True) if self._shifts else None
