"""A resume that changes a setting keeps schedules and best values meaning what they say."""

from pathlib import Path

import pytest
import torch
from support import blobs, config, refused, small_run, watch
from torch import nn

from trainer import Trainer, hooks


@pytest.mark.parametrize("sizes", [(4, 16), (16, 4), (4, 16, 8)])
@pytest.mark.parametrize("extra_steps", [0, 1])
def test_a_schedule_in_epochs_follows_the_epochs_through_another_batch_size(sizes, extra_steps):
    schedule = {"type": "step", "every": "2 epochs", "gamma": 0.1, "warmup": "2 epochs"}
    seen = []
    for stage, size in enumerate(sizes):
        run = small_run(data={"train": blobs(48)}, batch_size=size, schedule=schedule, out="run")

        def note(registry):
            seen.append((registry["run.epoch"], registry["optimizer.current_lr"] / registry["optimizer.lr"]))

        run.add_hook(note, every="1 step", phase="gradients")
        run.add_hook(
            lambda registry, run=run: registry.assign("run.stop_reason", "enough"),
            "enough",
            every="1 step" if extra_steps else "1 epoch",
            when=f"run.epoch >= {2 * stage + 3}",
        )
        run.fit(epochs=9, resume=True)
    warm_up = [factor for epoch, factor in seen if epoch < 2]
    assert warm_up == pytest.approx([(step + 1) / len(warm_up) for step in range(len(warm_up))])
    later = seen[len(warm_up) :]
    assert later[-1][0] >= 4 and [factor for _, factor in later] == pytest.approx([0.1 ** (n // 2) for n, _ in later])


def test_a_warm_up_in_epochs_goes_on_from_its_place():
    def make(size):
        schedule = {"type": "warmup", "warmup": "2 epochs"}
        return small_run(data={"train": blobs(48)}, batch_size=size, schedule=schedule, out="run")

    make(4).fit(epochs=1)
    rates = watch(run := make(16), "optimizer.current_lr", every="1 step", phase="gradients")
    run.fit(epochs=3, resume=True)
    assert [each / run.registry["optimizer.lr"] for each in rates] == pytest.approx([4 / 6, 5 / 6, 1, 1, 1, 1])


@pytest.mark.parametrize("change", [{"loss.label_smoothing": 0.3}, {"loss.weight": [1, 2, 9]}])
@pytest.mark.parametrize(
    "hook",
    [{"type": "early_stop", "restore_best": True}, {"type": "checkpoint", "when": "new_min(scores.validation.loss)"}],
)
def test_a_changed_loss_is_not_held_against_the_earlier_ones_best(change, hook):
    def fit(epochs, **overrides):
        return Trainer.from_config(path, {"hooks": {"best": hook}} | overrides, out="run").fit(epochs, resume=True)

    path = config()
    fit(1)
    fit(2)
    with refused("must forget the earlier values of scores.validation.loss", 'accept_changes = "hooks.best"'):
        fit(3, **change)
    summary = fit(3, **change, **{"run.accept_changes": "hooks.best"})
    assert summary.get("shared.best.best", summary["scores.validation.loss"]) == summary["scores.validation.loss"]
    assert fit(4)["run.epoch"] == 4


def with_early_stop(loss):
    run = small_run(loss=loss, data={"train": blobs(), "validation": blobs(seed=1)}, out="run")
    run.add_hook(hooks.EarlyStop(patience=99), "best")
    return run


def test_a_torch_losss_class_weights_count_as_a_change():
    def weighted(last):
        return with_early_stop(nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, last])))

    weighted(2.0).fit(1)
    weighted(2.0).fit(2, resume=True)
    with refused("hook best must forget"):
        weighted(9.0).fit(3, resume=True)


def test_a_loss_that_a_hook_has_annealed_is_no_changed_loss():
    loss = nn.CrossEntropyLoss()
    for epochs in (1, 2):
        run = with_early_stop(loss)
        run.add_hook(lambda r: r.assign("loss.label_smoothing", r["run.epoch"] / 10), "anneal")
        run.fit(epochs, resume=True)
    assert loss.label_smoothing == 0.2


def test_a_loss_in_a_project_that_has_moved_is_no_changed_loss():
    Path("here").mkdir()
    Path("here/mine.py").write_text("import torch\n\ndef loss(x, y):\n    return (x - y).square().mean()\n")
    Path("here/t.csv").write_text("x,y\n" + "".join(f"{n},{n % 7}\n" for n in range(40)))
    Path("here/c.toml").write_text(
        'data.train = { path = "t.csv", target = "y" }\ndata.validation.split = 0.2\nloss.type = "mine.py:loss"\n'
        'layers = [{ type = "dense", size = 1 }]\noptimizer.type = "adam"\nhooks.best.type = "early_stop"'
    )
    Trainer.from_config("here/c.toml", out="here/run").fit(1)
    Path("here").rename("there")
    assert Trainer.from_config("there/c.toml", out="there/run").fit(2, resume=True)["run.epoch"] == 2


def test_the_loss_may_change_in_a_fork_from_before_the_first_score():
    with_early_stop(nn.CrossEntropyLoss()).fit(2)
    fork = small_run(
        loss=nn.CrossEntropyLoss(label_smoothing=0.2), data={"train": blobs(), "validation": blobs(seed=1)}, out="fork"
    )
    fork.add_hook(hooks.EarlyStop(patience=99), "best")
    summary = fork.fit(1, resume="run", at=1)
    assert summary["shared.best.best"] == summary["scores.validation.loss"]


def test_restore_best_that_is_turned_on_later_gives_the_model_that_it_reports():
    def fit(epochs, restores, **options):
        x, y = blobs()
        run = small_run(data={"train": (x, y), "validation": (x, (y + 1) % 3)}, out="run", **options)
        run.add_hook(hooks.EarlyStop(patience=99, restore_best=restores), "best")
        return run.fit(epochs, resume=True)

    fit(6, False)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.safetensors")}
    with refused("were not kept", 'accept_changes = "hooks.best"'):
        fit(10, True)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.safetensors")}
    summary = fit(10, True, accept_changes="hooks.best")
    assert summary["shared.best.best"] == summary["scores.validation.loss"] and summary["run.exported"]
