"""Mistakes that give a plausible result, and so must be spoken of."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from support import command, refused
from torch import nn

from trainer import BatchLoss, Trainer, check_gradients, export_model, load_model, load_weights

QUICK = ("--set", "run.steps=4", "--set", "data.validation.folds=2")


@pytest.mark.parametrize("engine", ["hybrid", "torch"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_an_optimizer_that_no_gradient_reaches(engine, is_cut, log):
    def of_first(network, batch):
        made = network[0](batch[0])
        return network[1](made.detach() if is_cut else made).square().mean()

    network = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1))
    optimizers = {name: torch.optim.SGD(part.parameters()) for name, part in zip("gd", network, strict=True)}
    losses = {"g": BatchLoss(of_first), "d": BatchLoss(lambda network, batch: network(batch[0]).square().mean())}
    Trainer(network, optimizers, losses, {"train": (torch.randn(64, 256), torch.zeros(64))}, engine=engine).fit(steps=3)
    assert [line[:28] for line in log if "got a gradient" in line] == ["no parameter of optimizers.g"] * is_cut


def sales(rows=120):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"shop": random.choice(["a", "b"], rows), "share": random.uniform(0, 0.25, rows).round(3)})
    table["day"] = pd.date_range("2021-01-01", periods=rows).date
    return table.assign(sold=random.uniform(50, 90, rows).round(1))


def test_totals_in_any_language_and_a_target_that_swamps_the_others():
    (table := sales()).to_csv("t.csv", index=False)
    text, init = Path("t.csv").read_text(), ("init", "--from", "t.csv", "--target", "sold")
    assert "100 times" not in command(*init, "clean").output
    Path("t.csv").write_text(f"{text}Summe,,,{table.sold.sum():.0f}\n")
    assert "line 122 is a row of totals, as its sold shows" in command(*init, "totals", code=2).output
    Path("t.csv").write_text(f"{text}a,0.1,2021-06-01,7000000\n")
    assert "122 has over 100 times any other" in " ".join(command(*init, "outlier").output.split())


def test_spacers_other_units_and_the_scores_of_a_refit():
    sales().to_csv("t.csv", index=False)
    command("init", "--from", "t.csv", "--target", "sold", "--time", "day", ".")
    command("fit", "config.toml", "--out", "run", *QUICK, "--set", "data.validation.refit=2")
    assert "score the folder of its folds" in command("score", "config.toml", "run/refit-1", *QUICK, code=2).output
    assert "scores.validation.rmse" in command("score", "config.toml", "run", *QUICK).output

    Path("new.csv").write_text("shop,share,day\na,0.1,2031-01-01\n,,\nb,,2021-02-01\n")
    assert "far outside" not in command("predict", "run", "new.csv", "--out", "p.csv").output
    assert pd.read_csv("p.csv", skip_blank_lines=False).prediction.isna().tolist() == [False, True, False]
    Path("new.csv").write_text("shop,share,day\na,0.1,2021-01-01\nb,25,2021-02-01\n")
    assert command("predict", "run", "new.csv", "--out", "p.csv").output.count("share is 25 in new.csv, line 3") == 1
    Path("new.csv").write_text("shop,share,day\na,5%,2021-01-01\n")
    assert "0.05 if they were fractions" in command("predict", "run", "new.csv", "--out", "p.csv", code=2).output


def test_a_frame_in_other_units(log):
    command("init", "iris", ".")
    Trainer.from_config("config.toml", out="run").fit(epochs=1)
    table, model = pd.read_csv("data/iris.csv").drop(columns="species"), load_model("run")
    model.predict(table)
    assert not any("far outside" in line for line in log)
    with refused("sepal_length seems to be in another unit"):
        model.predict(table * 100)
    model.predict(table[:3] * 100)
    assert sum("far outside" in line for line in log) == 1


def test_a_network_that_draws_its_own_noise_is_checked_exported_and_loaded():
    class Gan(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = nn.Linear(2, 3)

        def forward(self, noise):
            return self.generator(noise)

    gan, noise = Gan(), torch.randn(4, 2)
    assert check_gradients(gan, forward=lambda gan: gan(torch.randn(4, 2))).passed
    assert torch.get_default_dtype() == torch.float32
    export_model(gan, "gan.pt2", "torch", example=noise)
    torch.testing.assert_close(torch.export.load("gan.pt2").module()(noise), gan(noise).detach())
    save_file(gan.state_dict(), "gan.safetensors")
    with refused("part generator"):
        load_weights(nn.Linear(2, 3), "gan.safetensors")
    with refused("comes before the path"):
        load_weights("gan.safetensors", gan)


def test_a_table_where_a_config_or_a_model_belongs_and_a_misspelt_target():
    with pd.ExcelWriter("t.xlsx") as book:
        sales().to_excel(book, sheet_name="Sales", index=False)
        pd.DataFrame({"note": ["x"]}).to_excel(book, sheet_name="Notes", index=False)
    assert "trainer init --from t.xlsx" in command("fit", "t.xlsx", code=2).output
    assert "model first" in command("predict", "t.xlsx", "run", "--out", "p.csv", code=2).output
    assert "did you mean sold" in command("init", "--from", "t.xlsx", "--target", "sodl", ".", code=2).output
