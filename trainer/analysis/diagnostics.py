"""`run.diagnostics`: the page's figures of a model, computed from the validation passes that the run makes anyway."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.analysis.figure_data import class_figures, residual_figures
from trainer.analysis.pictures import sample_data_url
from trainer.analysis.validation_sample import ValidationSample, sampled_pictures, sampled_rows
from trainer.core.log import logger
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.engines.step import Step
from trainer.networks.losses import is_standard_loss
from trainer.registry.formatting import format_value
from trainer.scorers import Scorer, ScorerCollection
from trainer.scorers.class_batch import ClassBatch, as_class_batch
from trainer.scorers.collection import named_scores
from trainer.scorers.scorer import RunThreshold
from trainer.scorers.torchmetrics_adapter import TorchMetricsScorer

_MAX_PICTURES = 24
_BUILT_IN_MODULES = ("trainer.scorers.", "trainer.networks.", "torch.nn.")
_UNKNOWN_OUTPUT_ERRORS = (RuntimeError, IndexError, ValueError)  # Outputs of an unknown form may raise these.


@dataclass
class _ValidationPass:
    samples: list[ValidationSample]  # one for each worker
    scorers: ScorerCollection
    labels: Sequence[Any] | None
    step: int
    threshold: float | None
    result: dict[str, Any] | None = None  # cached by `Diagnostics.compute`

    @property
    def link(self) -> str:
        return self.samples[0].link

    @property
    def threshold_or_half(self) -> float:
        return 0.5 if self.threshold is None else self.threshold

    def configure(self, scorer: Scorer, weights: Tensor | None) -> Scorer:
        """Tells `scorer` how the sampled rows are laid out, and returns it."""
        ignore_index = self.samples[0].ignore_index
        vars(scorer).update(class_axis=-1, link=self.link, ignore_index=ignore_index, sample_weights=weights)
        return scorer

    def class_batch(self, rows: dict[str, Tensor]) -> ClassBatch:
        """Returns sampled rows as a classifier's batch, whose `multi_hot` is set only if they are multi-label."""
        predictions = rows["predictions"]
        if self.link == "none" and ((predictions < 0) | (predictions > 1)).any():
            predictions = predictions.double().softmax(1)  # The ranking scorers treat logits in the same way.
        batch = as_class_batch(predictions, rows["targets"], self.configure(Scorer(), rows.get("weights")))
        if batch.has_one_label is None or batch.has_one_label.all():
            batch.multi_hot = None
        return batch


class Diagnostics:
    """Keeps a sample of each validation run's latest pass, and turns it into figures on demand."""

    def __init__(self, step: Step, pipeline: Pipeline) -> None:
        self._updates = step.updates
        self._pipeline = pipeline
        self._passes: dict[str, _ValidationPass] = {}

    def new_sample(self) -> ValidationSample:
        """Returns an empty sample, through which the caller passes the batches of `run.evaluate`."""
        return ValidationSample()

    def record_pass(
        self,
        run: str,
        samples: list[ValidationSample],
        scorers: ScorerCollection,
        labels: Sequence[Any] | None,
        step: int,
        threshold: float | None,
    ) -> None:
        """Records the latest pass of the validation run named `run`, with each worker's sample."""
        self._passes[run] = _ValidationPass(samples, scorers, labels, step, threshold)

    def compute(self) -> dict[str, Any]:
        """Returns each validation run's figures and baseline scores, as values that JSON can hold."""
        passes = dict(self._passes)
        for name, latest in passes.items():
            if latest.result is not None:
                continue
            is_table = bool(self._pipeline.made_of)
            latest.result = {"step": latest.step, "threshold": latest.threshold, "is_table": is_table}
            try:
                latest.result |= self._figures(latest)
            except _UNKNOWN_OUTPUT_ERRORS as error:
                logger.trace(f"validation run {name} has no figures: {error}")
        return {name: latest.result for name, latest in passes.items()}

    def _figures(self, latest: _ValidationPass) -> dict[str, Any]:
        rows, total = sampled_rows(latest.samples)
        if not rows or not rows["predictions"].isfinite().all():
            return {}
        predictions = rows["predictions"]
        targets = rows["targets"]
        is_hard = (targets == 0) | (targets == 1) | (targets == -100) | targets.isnan()
        has_soft_targets = targets.shape == predictions.shape and not is_hard.all()
        is_regression = latest.link in ("none", "rate") and targets.numel() == predictions.numel()
        if is_regression or (has_soft_targets and latest.link == "sigmoid"):
            figures, constant = self._regression_figures(rows)
        else:
            figures, constant = self._classification_figures(latest, rows)
        constant = constant.to(predictions.dtype).expand_as(predictions)
        figures["baseline"] = self._baseline_scores(latest, constant, targets, rows.get("weights"))
        with suppress(*_UNKNOWN_OUTPUT_ERRORS):  # Pictures of several sizes cannot be concatenated.
            figures["samples"] = _example_pictures(latest, figures.get("labels"))
        return {"rows": len(targets), "total": total} | figures

    def _regression_figures(self, rows: dict[str, Tensor]) -> tuple[dict[str, Any], Tensor]:
        """Returns the figures, and the best constant prediction: the mean target."""
        predictions = rows["predictions"]
        targets = rows["targets"].reshape(predictions.shape).double()
        weights = rows.get("weights", torch.ones(len(targets))).double()
        mean = weights @ targets / weights.sum()
        names = self._target_names(predictions.shape[1])
        return residual_figures(predictions, targets, names if len(names) > 1 else [""]), mean

    def _classification_figures(
        self, latest: _ValidationPass, rows: dict[str, Tensor]
    ) -> tuple[dict[str, Any], Tensor]:
        """Returns the figures, and the best constant prediction: the frequency of each class."""
        batch = latest.class_batch(rows)
        classes = batch.predictions.shape[1]
        if batch.multi_hot is None:
            counts = batch.bincount(batch.labels, classes)
        else:
            counts = batch.weights.double() @ batch.multi_hot.double()
        outputs = rows["predictions"].shape[1]  # A single output stands for the second of two classes.
        frequencies = (counts / batch.label_weights.sum(0))[-outputs:]
        labels = latest.labels if latest.labels and len(latest.labels) == classes else self._target_names(classes)
        figures = class_figures(batch, labels, latest.threshold_or_half, are_probabilities=latest.link != "none")
        return figures, frequencies

    def _target_names(self, count: int) -> list[str]:
        names = self._pipeline.schema.targets if self._pipeline.schema else []
        return names if len(names) == count else list(map(str, range(count)))

    def _baseline_scores(
        self, latest: _ValidationPass, predictions: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[str, float]:
        """Returns what constant `predictions` score under the built-in scorers and loss.

        The user's own scorers and losses are not called again, since they may count their calls.
        """
        scores: dict[str, Any] = {}
        outputs = predictions.logit(1e-7) if latest.link == "sigmoid" else predictions.clamp(min=1e-30).log()
        for name in latest.scorers:
            if _is_built_in(latest.scorers[name]):
                with suppress(*_UNKNOWN_OUTPUT_ERRORS):
                    scorer = latest.configure(copy.copy(latest.scorers[name]), weights)
                    if isinstance(scorer.threshold, RunThreshold):  # It was tuned for the model's probabilities.
                        scorer.threshold = Scorer.threshold
                    scorer.reset()
                    scorer.update(outputs if scorer.raw else predictions, targets)
                    scores.update(named_scores(name, scorer.compute()))
        objective = self._updates[0].objective
        if len(self._updates) == 1 and is_standard_loss(objective.loss) and _is_built_in(objective.loss):
            with suppress(*_UNKNOWN_OUTPUT_ERRORS), torch.no_grad():
                if latest.link == "none":
                    outputs = self._pipeline.targets(predictions)
                    targets = self._pipeline.targets(targets)
                loss = objective.from_outputs(outputs, targets if weights is None else (targets, weights)).loss
                scores["loss"] = None if objective.is_summed else float(loss)
        return {name: value for name, value in scores.items() if isinstance(value, float) and math.isfinite(value)}


def _is_built_in(scorer_or_loss: object) -> bool:
    module = type(scorer_or_loss).__module__
    return module.startswith(_BUILT_IN_MODULES) and not isinstance(scorer_or_loss, TorchMetricsScorer)


def _captions(latest: _ValidationPass, rows: dict[str, Tensor], labels: list[str] | None) -> list[tuple[str, str]]:
    """Returns the actual and the predicted label of each picture. Without such labels, both are its target."""
    if labels:
        batch = latest.class_batch(rows)
        if batch.multi_hot is None and len(batch.labels) == len(rows["inputs"]):
            actual = [labels[c] for c in batch.labels.tolist()]
            predicted = [labels[c] for c in batch.predicted_classes(latest.threshold_or_half).tolist()]
            return list(zip(actual, predicted, strict=True))
    texts = [format_value(target.item()) if target.numel() == 1 else "" for target in rows["targets"]]
    return [(text, text) for text in texts]


def _example_pictures(latest: _ValidationPass, labels: list[str] | None) -> list[dict[str, Any]]:
    """Returns some input pictures with their captions. Mistakes come first, and get half the places if they can."""
    rows = sampled_pictures(latest.samples)
    if not rows:
        return []
    captions = _captions(latest, rows, labels)
    is_right = [actual == predicted for actual, predicted in captions]
    order = torch.randperm(len(captions), generator=torch.Generator().manual_seed(0)).tolist()
    right = [row for row in order if is_right[row]]
    wrong = [row for row in order if not is_right[row]]
    max_wrong = max(_MAX_PICTURES // 2, _MAX_PICTURES - len(right))
    pictures = []
    for row in (wrong[:max_wrong] + right)[:_MAX_PICTURES]:
        actual, predicted = captions[row]
        url = sample_data_url(rows["inputs"][row].float().numpy())
        pictures.append({"picture": url, "actual": actual, "predicted": predicted})
    return pictures
