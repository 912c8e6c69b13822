"""Small models of a table, for the tests of how tables are read."""

from pathlib import Path

import tomli_w

from trainer import Trainer, load_model

STANDARDISE, IMPUTE = {"type": "standardise"}, {"type": "impute", "indicator": True}


def config_for(frame, steps=(), loss="squared_error", size=1, epochs=1, data=None, **tables):
    frame.to_csv("t.csv", index=False)
    config = {
        "run": {"epochs": epochs, "seed": 0, "engine": "torch"},
        "data": {"train": {"path": "t.csv", "target": "y"} | (data or {})},
        "preprocess": list(steps),
        "layers": [{"type": "dense", "size": size}],
        "loss": {"type": loss} if isinstance(loss, str) else loss,
        "optimizer": {"type": "adam", "lr": 0.1, "schedule": {"type": "cosine"}},
    }
    Path("c.toml").write_text(tomli_w.dumps(config | tables))
    return "c.toml"


def trained(frame, *arguments, out="run", **options):
    """Trains a linear model on `frame`, through the file t.csv, and loads it from the folder `out`."""
    Trainer.from_config(config_for(frame, *arguments, **options), out=out).fit()
    return load_model(out)
