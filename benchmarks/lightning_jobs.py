"""Lightning modules as their authors wrote them: a small dense one, and five from published packages.

Each function returns the module, the keywords for its data, and the arguments of Lightning's `Trainer`.
With `exact`, nothing is drawn at random, so that two loops must give the same weights.
"""

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def dense(exact=False):
    import lightning

    class Dense(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

        def _step(self, batch, stage):
            logits = self.network(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            self.log(f"{stage}_loss", loss, on_epoch=True)
            self.log(f"{stage}_accuracy", (logits.argmax(1) == batch[1]).float().mean(), on_epoch=True)
            return loss

        def training_step(self, batch, batch_idx):
            return self._step(batch, "train")

        def validation_step(self, batch, batch_idx):
            self._step(batch, "val")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    x = torch.randn(10_000, 20)
    y = (x[:, :3] * x[:, 3:6]).argmax(1)
    train = DataLoader(TensorDataset(x[:8000], y[:8000]), 32, shuffle=not exact)
    return Dense(), [train, DataLoader(TensorDataset(x[8000:], y[8000:]), 32)], {"max_epochs": 1 if exact else 20}


def series(count, length):
    """Daily values with a weekly season, a trend and noise."""
    generator = np.random.default_rng(0)
    days = np.arange(length)
    frames = []
    for number in range(count):
        season = generator.uniform(1, 3) * np.sin(2 * np.pi * days / 7 + generator.uniform(0, 6))
        values = 10 + generator.uniform(0, 0.02) * days + season + generator.normal(0, 0.3, length)
        frames.append(pd.DataFrame({"unique_id": f"s{number}", "ds": days, "y": values}))
    return pd.concat(frames, ignore_index=True)


def _neuralforecast(kind, exact, **arguments):
    """It is set up as the package's own `fit` does it."""
    from neuralforecast import models
    from neuralforecast.tsdataset import TimeSeriesDataModule, TimeSeriesDataset

    dataset = TimeSeriesDataset.from_df(series(4, 80) if exact else series(64, 300))[0]
    steps = 12 if exact else 100
    if exact:
        arguments |= {"windows_batch_size": None, "optimizer": torch.optim.SGD, "learning_rate": 0.01}
    module = getattr(models, kind)(h=7, input_size=28, max_steps=steps, **arguments)
    module.val_size = 7
    data = TimeSeriesDataModule(
        dataset, batch_size=arguments.get("n_series", 2 if exact else 32), shuffle_train=not exact
    )
    return module, [data], {"max_steps": steps, "val_check_interval": steps // 2, "check_val_every_n_epoch": None}


def nhits(exact=False):
    return _neuralforecast("NHITS", exact)


def patchtst(exact=False):
    dropout = dict.fromkeys(("dropout", "fc_dropout"), 0.0) if exact else {}
    return _neuralforecast("PatchTST", exact, **dropout)


def tsmixer(exact=False):
    return _neuralforecast("TSMixer", exact, n_series=4 if exact else 64, **{"dropout": 0.0} if exact else {})


def tcn(exact=False):
    return _neuralforecast("TCN", exact)


def tft(exact=False):
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    frame = series(2, 80) if exact else series(16, 300)
    frame["weekday"] = (frame["ds"] % 7).astype(str)
    train = TimeSeriesDataSet(
        frame[frame["ds"] < frame["ds"].max() - 7],
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=28,
        max_prediction_length=7,
        static_categoricals=["unique_id"],
        time_varying_known_categoricals=["weekday"],
        time_varying_unknown_reals=["y"],
        add_relative_time_idx=True,
    )
    validation = TimeSeriesDataSet.from_dataset(train, frame, predict=True, stop_randomization=True)
    torch.manual_seed(0)
    changes = {"dropout": 0.0, "optimizer": "sgd", "learning_rate": 0.01} if exact else {"optimizer": "adam"}
    module = TemporalFusionTransformer.from_dataset(train, **changes)
    loaders = [train.to_dataloader(not exact, 16 if exact else 64), validation.to_dataloader(False, 64)]
    return module, loaders, {"max_epochs": 2 if exact else 4, "gradient_clip_val": 0.1}


JOBS = {"dense": dense, "nhits": nhits, "patchtst": patchtst, "tsmixer": tsmixer, "tcn": tcn, "tft": tft}
