"""`Scorer`, and the built-in scorers. Each is exact over the whole set, whatever the batches."""

from trainer.scorers.accuracy import Accuracy, BinaryAccuracy
from trainer.scorers.classification import F1, ConfusionMatrix, Precision, Recall
from trainer.scorers.collection import ScorerCollection
from trainer.scorers.perplexity import Perplexity
from trainer.scorers.probabilities import AveragePrecision, Brier, LogLoss, RocAuc
from trainer.scorers.regression import MAE, R2, RMSE
from trainer.scorers.scorer import Scorer

__all__ = [
    "F1",
    "MAE",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BinaryAccuracy",
    "Brier",
    "ConfusionMatrix",
    "LogLoss",
    "Perplexity",
    "Precision",
    "Recall",
    "RocAuc",
    "Scorer",
    "ScorerCollection",
]
