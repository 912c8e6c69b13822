"""Small models of a table, for the tests of how tables are read."""

from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from support import command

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


def from_recipe(frame, *flags, name="job", settings=()):
    """Runs `trainer init --from` and `trainer fit` on `frame`, whose target is y, and loads the model `<name>/run`."""
    frame.to_csv(f"{name}.csv", index=False)
    command("init", "--from", f"{name}.csv", "--target", "y", *flags, name)
    settings = ("hooks.importance.enabled=false", "data.validation.folds=2", *settings)
    command("fit", f"{name}/config.toml", "--out", f"{name}/run", *(f"--set={each}" for each in settings))
    return load_model(f"{name}/run")


def shop(rows, seed=0, towns="abc", products=20):
    """Returns sales with a column of each type. Only the review says whether a buyer was pleased."""
    random = np.random.default_rng(seed)
    is_pleased = random.random(rows) < 0.5
    filler = [f"word{number}" for number in range(60)]
    reviews = [
        " ".join(random.permutation([*random.choice(filler, 6), "Lovely" if each else "awful"])) for each in is_pleased
    ]
    frame = pd.DataFrame(
        {
            "size": random.lognormal(size=rows).round(2),
            "weight": [f"{each} kg" for each in random.integers(1, 90, rows)],
            "town": random.choice(list(towns), rows),
            "product": [f"item {each}" for each in random.integers(0, products, rows)],
            "day": (np.datetime64("2024-01-01") + random.integers(0, 400, rows)).astype(str),
            "review": reviews,
        }
    )
    frame.loc[::17, "size"] = np.nan
    return frame, is_pleased
