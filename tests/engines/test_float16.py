import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, small_run, watch
from torch import nn

from trainer import RunError, batch_order, hooks
from trainer.engines import loss_scaling


def steep(outputs, targets):
    """Its gradients overflow at the first scales."""
    return 300 * nn.functional.cross_entropy(outputs, targets)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_gives_the_bits_of_a_loop_with_torchs_grad_scaler(accumulate, monkeypatch):
    monkeypatch.setattr(loss_scaling, "_GROWTH_INTERVAL", 3)
    (x, y), network, norms = blobs(40), mlp(), []
    optimizer, scaler = torch.optim.Adam(network.parameters(), 0.01), torch.amp.GradScaler("cpu", growth_interval=3)
    for step in (rows for epoch in range(6) for rows in batch_order(40, 0, epoch).split(10)):
        optimizer.zero_grad()
        for rows in step.chunk(accumulate):
            with torch.autocast("cpu", torch.float16):
                loss = steep(network(x[rows]), y[rows])
            scaler.scale(loss / accumulate).backward()
        scaler.unscale_(optimizer)
        if all(each.grad.isfinite().all() for each in network.parameters()):
            norms.append(network[0].weight.grad.norm())
        scaler.step(optimizer), scaler.update()
    run = small_run(
        loss=steep, data={"train": (x, y)}, precision="float16", batch_size=10 // accumulate, accumulate=accumulate
    )
    seen = []
    run.add_hook(
        lambda r: seen.append(r["grads.0.weight"].norm()), phase="gradients", every="1 step", reads="grads.0.weight"
    )
    found = run.fit(epochs=6)
    assert_same(run, network)
    assert seen == norms and 3 < found["run.skipped_steps"] == 24 - len(norms)
    assert found["run.loss_scale"] == scaler.get_scale()


def test_the_scale_resumes_and_a_skipped_step_shows_zero_gradients():
    def make(out):
        (run := small_run(loss=steep, precision="float16", out=out)).add_hook(hooks.Metric("grads.**"), every="1 step")
        return run

    assert_resumes(make, breaks=(2, 7, 13), epochs=4)
    first = watch(run := make("first"), "grads.0.weight", every="1 step", reads="grads.0.weight", times=1)
    with pytest.raises(RunError, match="overflowed"):
        run.fit(steps=1)
    assert run.registry["run.skipped_steps"] == 1 and not first[0].any()


def test_a_gradient_that_no_scale_mends_is_an_error():
    with pytest.raises(RunError, match="not finite at step 17"):
        small_run(loss=lambda outputs, _: (outputs.float() * 0).sqrt().sum(), precision="float16").fit(steps=30)
