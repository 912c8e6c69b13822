"""Modules from published packages train to the weights that Lightning gives them, and log the same values."""

import pytest
from lightning_jobs import JOBS
from lightning_modules import under_lightning, with_ours
from lit import assert_close, quiet_lightning

from trainer import Trainer, export_model

PACKAGES = {"nhits": "neuralforecast", "patchtst": "neuralforecast", "tft": "pytorch_forecasting"}
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", JOBS)
def test_weights_and_logged_values(name):
    with quiet_lightning():
        theirs, data, arguments = JOBS[name](exact=True)
        first = {key: value.clone() for key, value in theirs.state_dict().items()}
        expected = under_lightning(theirs, data, arguments).callback_metrics
    ours, data, arguments = JOBS[name](exact=True)
    run = with_ours(ours, data, arguments)
    assert max((value - first[key]).abs().max() for key, value in theirs.state_dict().items()) > 1e-3
    assert_close(ours, theirs, 1e-4)
    assert_close(
        *({key: float(value) for key, value in each.items()} for each in (ours.trainer.callback_metrics, expected)),
        1e-4,
    )
    assert run.registry["run.engine"] != "torch"


@pytest.mark.parametrize("name", PACKAGES)
def test_they_resume_exactly_and_export(name):
    def make(out):
        module, data, arguments = JOBS[name](exact=True)
        return Trainer.from_lightning(module, *data, out=out, seed=0, **arguments), module

    whole, expected = make(None)
    whole.fit()
    make("run")[0].fit(steps=7)
    run, module = make("run")
    run.fit(resume=True)
    assert_close(module, expected, 0)
    export_model(module, "model.ckpt", "lightning")
    assert_close(type(module).load_from_checkpoint("model.ckpt", weights_only=False), module, 0)
