import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from support import assert_same, blobs, command, config, refused, small_run, watch
from torch.utils.data import TensorDataset

from trainer import BatchLoss, Trainer, load_model
from trainer.data import array_preparation
from trainer.data.images.image_folders import read_labelled_images
from trainer.hooks import Flip

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)
GREY = PICTURE.convert("L")


def upright(path):
    (exif := Image.Exif())[0x0112] = 6
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def folder(*classes):
    for name in classes:
        Path("pictures", name).mkdir(parents=True)
        PICTURE.save(f"pictures/{name}/plain.png")
    return Path("pictures")


@pytest.mark.parametrize(
    ("name", "save", "wanted"),
    [
        ("a.PNG", PICTURE.save, PICTURE),
        ("a.bmp", PICTURE.save, PICTURE),
        ("misnamed.jpg", lambda path: PICTURE.save(path, "PNG"), PICTURE),
        ("deeper/a.tiff", PICTURE.save, PICTURE),
        ("a.png", upright, PICTURE),
        ("a.png", GREY.save, GREY),
        ("a.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY),
        ("a.gif", PICTURE.save, PICTURE),
        ("a.png", Image.new("RGBA", (6, 4), (9, 9, 9, 0)).save, Image.new("L", (6, 4), 255)),
        ("a.png", Image.fromarray(np.pad(PIXELS, ((0, 0), (2, 2), (0, 0)))).save, PICTURE),
    ],
)
def test_a_picture_is_read_as_it_is_seen(name, save, wanted, log):
    root = folder("cat", "dog")
    (path := root / "cat" / name).parent.mkdir(exist_ok=True), save(path)
    for junk in (".DS_Store", "._a.png", "Thumbs.db"):
        (root / "cat" / junk).write_text("")
    source = read_labelled_images(root, (4, 6))
    assert (source.labels, source.targets.tolist(), log) == (["cat", "dog"], [0, 0, 1], [])
    np.testing.assert_array_equal(
        source.inputs[:1][0], np.asarray(wanted.convert("RGB")).transpose(2, 0, 1) / np.float32(255)
    )


def test_every_broken_picture_is_named_before_step_1():
    path = config(example="images")
    whole = Path("data/shapes/square/007.png").read_bytes()
    (
        Path("data/shapes/square/007.png").write_bytes(whole[: len(whole) // 2]),
        Path("data/shapes/circle/x.jpg").write_text(""),
    )
    stderr = command("fit", path, code=2).stderr
    assert (
        "square/007.png is a broken picture" in stderr
        and "circle/x.jpg is a broken" in stderr
        and not os.path.exists("runs")
    )


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (("train", "val"), {}, "sets and not classes"),
        (("cat",), {}, "only the class cat"),
        (("cat", "dogs"), {"labels": ["cat", "dog"]}, "did you mean dog"),
        (("cat", "."), {}, "is in no class's folder"),
    ],
)
def test_a_folder_that_is_not_one_of_classes_is_refused(classes, options, message):
    root = folder(*(name for name in classes if name != "."))
    "." in classes and PICTURE.save(root / "loose.png")
    with refused(message):
        read_labelled_images(root, 4, **options)


def test_a_later_set_keeps_the_training_classes_numbers():
    assert read_labelled_images(folder("Dog"), 4, labels=["cat", "dog"]).targets.tolist() == [1]


def test_pictures_are_predicted_by_name_as_they_were_scored():
    path = config('[data.test]\nimages = "few"', "images")
    shutil.copytree("data/shapes/triangle", "few/triangle")
    command("fit", path, "--set", "run.epochs=4", "--out", "run")
    command("predict", "run", "few", "--out", "p.csv")
    table, scores = (
        pl.read_csv("p.csv"),
        command("score", path, "run", "--json", "--set", "scorers.accuracy.on=test").stdout,
    )
    assert table["file"][7] == "triangle/007.png" and table.columns[2] == "probability_circle"
    assert f'"scores.test.accuracy": {(table["prediction"] == "triangle").mean()}' in scores
    assert load_model("run").predict("few/triangle/007.png").values[0].tolist() == pytest.approx(
        table.row(7)[2:], abs=1e-5
    )


def test_a_folder_too_large_for_memory_trains_alike(monkeypatch):
    path, runs = config(example="images"), []
    for most in (2**29, 1000):
        monkeypatch.setattr(array_preparation, "MAX_IN_MEMORY", most)
        runs.append(Trainer.from_config(path, {"preprocess": [], "run.engine": "hybrid"}))
        runs[-1].fit(steps=3)
    assert type(runs[1].registry["data.train.self"]).__name__ == "MemoryMappedData"
    assert_same(*runs)


def test_augmentation_reaches_only_training():
    path = config(
        '[[augment]]\ntype = "mine.py:fill"\nvalue = 7', "images", mine="def fill(x, value):\n    return x * 0 + value"
    )
    run, plain = Trainer.from_config(path), Trainer.from_config(path, {"augment": []})
    assert run.validate() == plain.validate()
    seen = watch(run, "batch.inputs", every="1 step")
    run.fit(steps=1)
    assert (seen[0] == 7).all()


@pytest.mark.parametrize(("kind", "message"), [("flip", "it takes pictures"), ("mixup", None)])
def test_augmenting_a_table(kind, message):
    run = Trainer.from_config(config(f'[[augment]]\ntype = "{kind}"'))
    if message:
        with refused(message):
            run.fit(epochs=1)
    else:
        summary = run.fit()
        assert summary["run.engine"] == "native" and summary["scores.validation.accuracy"] > 0.85


class Noisy(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + torch.randn(6) * getattr(self, "training", True), y


def test_a_split_of_an_augmenting_data_set():
    with refused("so it would be augmented too"):
        small_run(data={"train": Noisy(*blobs()), "validation": 0.2}).fit(epochs=1)
    (rows := Noisy(*blobs())).training = True
    registry = (run := small_run(data={"train": rows, "validation": 0.2})).registry
    run.fit(epochs=1)
    for name, is_plain in (("train", False), ("validation", True)):
        assert (
            next(registry[f"data.{name}.self"].batches(50)).inputs.equal(blobs()[0][registry[f"data.{name}.rows"]])
            == is_plain
        )


def test_a_training_switch_that_does_more_than_augment_is_left_on():
    class Unlabelled(Noisy):
        training = True

        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return (x, y) if self.training else x

    run = small_run(data={"train": Unlabelled(*blobs()), "validation": 0.2}, allow_augmented_validation=True)
    assert run.fit(epochs=1)["scores.validation.loss"] > 0 and run.registry["data.validation.self"].dataset.training


def test_a_batch_losss_pictures_are_augmented():
    x, seen = torch.rand(4, 1, 2, 3), []
    loss = BatchLoss(lambda network, batch: seen.append(batch[0]) or network(batch[0].flatten(1)).mean())
    run = small_run(loss=loss, data={"train": (x, torch.zeros(4))}, shuffle=False)
    run.add_hook(Flip(1.0))
    run.fit(steps=1)
    assert seen[-1].equal(x.flip(-1))


def test_bytes_are_predicted_as_their_picture_is():
    command("fit", config(example="images"), "--set", "run.epochs=1", "--out", "run")
    model = load_model("run")
    values = model.read("data/shapes/triangle/007.png").inputs[:1]
    torch.testing.assert_close(
        model.predict((values * 255).round().astype("uint8")).values, model.predict(values).values
    )
