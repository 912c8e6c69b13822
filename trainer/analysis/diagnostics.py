"""`run.diagnostics`: what the page shows of a model, made of its latest validation passes. No pass is added for it."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.analysis.figures import class_figures, residual_figures
from trainer.analysis.pictures import picture_address
from trainer.analysis.sampling import Sample, pictures_of, rows_of
from trainer.core.log import logger
from trainer.data.pipeline import Pipeline
from trainer.engines.step import Step
from trainer.networks.losses import is_known
from trainer.registry.plain import shown
from trainer.scorers import Scorer, ScorerCollection
from trainer.scorers.collection import scores_in
from trainer.scorers.labels import Labelled, labelled

_MOST_PICTURES = 24
_BUILT_IN = ("trainer.scorers.", "trainer.networks.", "torch.nn.")
_UNFIT = (RuntimeError, IndexError, ValueError)  # what outputs of a form that we do not know may raise


@dataclass
class _Pass:
    samples: list[Sample]
    scorers: ScorerCollection
    labels: Sequence[Any] | None
    step: int
    threshold: float | None
    result: dict[str, Any] | None = None

    def meaning(self, scorer: Scorer, weights: Tensor | None) -> Scorer:
        """Tells a scorer how the kept rows are laid out."""
        first = self.samples[0]
        vars(scorer).update(class_axis=-1, link=first.link, ignore_index=first.ignore_index, sample_weights=weights)
        return scorer


class Diagnostics:
    def __init__(self, step: Step, pipeline: Pipeline) -> None:
        self._updates, self._pipeline = step.updates, pipeline
        self._passes: dict[str, _Pass] = {}

    def new_sample(self) -> Sample:
        """Its `watching(batches)` passes on those of `run.evaluate`, and keeps some rows."""
        return Sample()

    def note(
        self, run: str, samples: list[Sample], scorers: ScorerCollection, labels: Sequence[Any] | None, step: int,
        threshold: float | None,
    ) -> None:  # fmt: skip
        """The latest pass of a validation run, with each worker's sample."""
        self._passes[run] = _Pass(samples, scorers, labels, step, threshold)

    def compute(self) -> dict[str, Any]:
        """For each validation run, its baseline's scores and its figures, as JSON can hold them."""
        passes = dict(self._passes)
        for name, each in passes.items():
            if each.result is None:
                each.result = {"step": each.step, "threshold": each.threshold, "is_table": bool(self._pipeline.made_of)}
                try:
                    each.result |= self._of(each)
                except _UNFIT as error:
                    logger.trace(f"validation run {name} has no figures: {error}")
        return {name: each.result for name, each in passes.items()}

    def _of(self, kept: _Pass) -> dict[str, Any]:
        rows, total = rows_of(kept.samples)
        if not rows or not rows["predictions"].isfinite().all():
            return {}
        predictions, targets, weights = rows["predictions"], rows["targets"], rows.get("weights")
        link = kept.samples[0].link
        found: dict[str, Any] = {"rows": len(targets), "total": total}
        shares = (torch.ones(len(targets)) if weights is None else weights).double()
        is_soft = targets.shape == predictions.shape and not ((targets == 0) | (targets == 1)).all()
        is_number = link in ("none", "rate") and targets.numel() == predictions.numel()
        if is_number or (is_soft and link == "sigmoid"):
            actual = targets.reshape(predictions.shape).double()
            constant = (shares @ actual / shares.sum()).to(predictions.dtype)
            names = self._names(predictions.shape[1])
            found |= residual_figures(predictions, actual, names if len(names) > 1 else [""])
        else:
            batch = self._labelled(kept, rows)
            classes = batch.rows.shape[1]
            sums = (
                batch.tally(batch.labels, classes)
                if batch.wanted is None
                else batch.weights.double() @ batch.wanted.double()
            )
            constant = (sums / batch.weights.sum()).to(predictions.dtype)[-predictions.shape[1] :]
            labels = kept.labels if kept.labels and len(kept.labels) == classes else self._names(classes)
            found |= class_figures(batch, labels, 0.5 if kept.threshold is None else kept.threshold, link != "none")
        found["baseline"] = self._baseline(kept, constant.expand_as(predictions), targets, weights)
        with suppress(*_UNFIT):  # pictures of several sizes
            found["samples"] = self._pictures(kept, found.get("labels"))
        return found

    def _names(self, count: int) -> list[str]:
        names = self._pipeline.schema.targets if self._pipeline.schema else []
        return names if len(names) == count else list(map(str, range(count)))

    def _labelled(self, kept: _Pass, rows: dict[str, Tensor]) -> Labelled:
        predictions = rows["predictions"]
        if kept.samples[0].link == "none" and ((predictions < 0) | (predictions > 1)).any():
            predictions = predictions.double().softmax(1)  # as the ranking scorers do
        batch = labelled(predictions, rows["targets"], kept.meaning(Scorer(), rows.get("weights")))
        batch.wanted = None if batch.is_single is None or batch.is_single.all() else batch.wanted
        return batch

    def _baseline(self, kept: _Pass, predictions: Tensor, targets: Tensor, weights: Tensor | None) -> dict[str, float]:
        """The user's own scorers and losses are not called again, since they may count their calls."""
        link, scores = kept.samples[0].link, dict[str, Any]()
        outputs = predictions.logit(1e-7) if link == "sigmoid" else predictions.clamp(min=1e-30).log()
        for name in kept.scorers:
            module = type(scorer := kept.scorers[name]).__module__
            if module.startswith(_BUILT_IN) and not module.endswith(".adapter"):
                with suppress(*_UNFIT):
                    (scorer := kept.meaning(copy.copy(scorer), weights)).reset()
                    scorer.update(outputs if scorer.raw else predictions, targets)
                    scores.update(scores_in(name, scorer.compute()))
        objective = self._updates[0].objective
        if (
            len(self._updates) == 1
            and is_known(objective.loss)
            and type(objective.loss).__module__.startswith(_BUILT_IN)
        ):
            with suppress(*_UNFIT), torch.no_grad():
                if link == "none":
                    outputs, targets = map(self._pipeline.targets, (predictions, targets))
                loss = objective.of_outputs(outputs, targets if weights is None else (targets, weights)).loss
                scores["loss"] = None if objective.is_summed else float(loss)
        return {name: value for name, value in scores.items() if isinstance(value, float) and math.isfinite(value)}

    def _pictures(self, kept: _Pass, labels: list[str] | None) -> list[dict[str, Any]]:
        """Up to half are mistakes."""
        if not (rows := pictures_of(kept.samples)):
            return []
        if labels and (batch := self._labelled(kept, rows)).wanted is None and len(batch.labels) == len(rows["inputs"]):
            chosen = batch.predicted(0.5 if kept.threshold is None else kept.threshold)
            pairs = [(labels[a], labels[b]) for a, b in zip(batch.labels.tolist(), chosen.tolist(), strict=True)]
        else:
            pairs = [(shown(each.flatten().tolist()[0]) if each.numel() == 1 else "",) * 2 for each in rows["targets"]]
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0)).tolist()
        wrong, right = ([n for n in order if (pairs[n][0] == pairs[n][1]) == side] for side in (False, True))
        places = (wrong[: max(_MOST_PICTURES // 2, _MOST_PICTURES - len(right))] + right)[:_MOST_PICTURES]
        return [
            {
                "picture": picture_address(rows["inputs"][n].float().numpy()),
                "actual": pairs[n][0],
                "predicted": pairs[n][1],
            }
            for n in places
        ]
