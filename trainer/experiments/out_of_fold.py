"""Collects each fold's predictions for its held-out rows into out_of_fold.csv."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer import keys
from trainer.core.log import logger
from trainer.experiments.cross_fitting import CrossFit
from trainer.models.model import Model
from trainer.models.quantiles import Quantiles
from trainer.registry.tree import Registry

OUT_OF_FOLD = "out_of_fold.csv"
_MAX_COLUMNS = 1000
_TRUTH = ("target", "weight")  # A frame of quantiles has these columns until it is calibrated.


def predict_held_out(registry: Registry, name: str | None, fold: int, cross_fit: CrossFit | None) -> Any:
    """Returns the fold's rows with the predictions that were scored, or None if no table can hold those."""
    import polars as pl

    if name is None or cross_fit is None:
        return None
    data = registry[f"data.{name}.self"]
    model = Model.of(registry)
    rows = data.rows.numpy() if data.kept is None else data.kept[data.rows.numpy()]
    if not cross_fit.has_choices:
        return _prediction_frame(model, registry[keys.EVALUATE](registry["network.self"], data), rows, fold)
    frames = []
    for half in (0, 1):
        positions = cross_fit.positions(half)
        if positions is not None and len(positions):
            model.threshold = cross_fit.threshold(half)
            frames.append(_prediction_frame(model, cross_fit.batches(half), rows[positions.numpy()], fold))
    return None if any(frame is None for frame in frames) else pl.concat(frames, how="vertical_relaxed")


def _prediction_frame(model: Model, batches: Any, rows: Any, fold: int) -> Any:
    """Returns a data frame of the batches' predictions, or None unless each row has one vector of them."""
    import polars as pl

    from trainer.models.prediction_tables import prediction_columns

    parts = []
    truths = []
    with closing(batches):
        for batch in batches:
            values = None if batch.outputs is None else batch.predictions(batch.class_axis)
            if not isinstance(values, Tensor) or values.ndim not in (1, 2) or values[0].numel() > _MAX_COLUMNS:
                return None
            parts.append(values.cpu())
            if model.quantiles:
                targets = batch.targets.reshape(len(values), -1)[:, 0].cpu().double()
                weights = torch.ones_like(targets) if batch.sample_weights is None else batch.sample_weights
                truths.append(torch.stack([targets, weights.to(targets)], 1))
    if len({part.shape[1:] for part in parts}) > 1 or sum(map(len, parts)) != len(rows):
        return None
    columns = prediction_columns(model, model._to_predictions(torch.cat(parts)))
    if truths:
        columns += [pl.Series(name, each) for name, each in zip(_TRUTH, torch.cat(truths).T.numpy(), strict=True)]
    return pl.DataFrame([pl.Series("row", rows + 1), pl.Series("fold", [fold] * len(rows)), *columns])


def calibrate(frames: Sequence[Any], quantiles: Quantiles, are_later: bool) -> tuple[list[Any], list[float]]:
    """Returns the folds' quantiles after calibration on all their rows, and the shifts that this took."""
    import polars as pl

    if any(frame is None for frame in frames):
        return list(frames), []
    frame = pl.concat(frames, how="vertical_relaxed")
    values, truth = (torch.from_numpy(frame[list(each)].to_numpy(writable=True)) for each in (quantiles.names, _TRUTH))
    quantiles = quantiles.calibrated(values, truth[:, 0], truth[:, 1], are_later)
    logger.info(f"the quantiles are calibrated on the {len(frame):,} rows that the folds held out")
    columns = map(pl.Series, quantiles.names, quantiles.apply(values).T.numpy())
    return [frame.drop(_TRUTH).with_columns(columns)], list(quantiles.shifts or ())


def write_out_of_fold(frames: Sequence[Any], folder: Path) -> None:
    """Writes the folds' predictions in the order of the table's rows."""
    import polars as pl

    from trainer.models.prediction_tables import write_table

    if any(frame is None for frame in frames):
        logger.info("there are no out-of-fold predictions, as they are not one row of numbers for each sample")
    else:
        write_table([pl.concat(frames, how="vertical_relaxed").sort("row").get_columns()], folder / OUT_OF_FOLD)
