"""A resume that changes a setting keeps schedules and best values meaning what they say."""

import pytest
from support import blobs, config, refused, small_run, watch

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


def test_restore_best_that_is_turned_on_later_gives_the_model_that_it_reports(log):
    def fit(epochs, restores):
        x, y = blobs()
        run = small_run(data={"train": (x, y), "validation": (x, (y + 1) % 3)}, out="run")
        run.add_hook(hooks.EarlyStop(patience=99, restore_best=restores), "best")
        return run.fit(epochs, resume=True)

    fit(6, False)
    summary = fit(10, True)
    assert summary["shared.best.best"] == summary["scores.validation.loss"] and summary["run.exported"]
    assert any("starts afresh" in each for each in log)
