"""What `redact` takes out, and what it leaves."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer import redact

PRIVATE = "s3cr3t"


@pytest.mark.parametrize(
    "value",
    [
        *({name: PRIVATE} for name in ("password", "DB_PASS", "apiKey", "hf_token", "key", "aws_secret_access_key")),
        {"hooks.notify.api_key": PRIVATE},
        {"hooks.notify.credentials.second": PRIVATE},
        {"auth": ["ada", PRIVATE]},
        {"headers": {"X-Api-Key": PRIVATE}},
        {"secret": PRIVATE, "failure": f"the login {PRIVATE!r} was refused"},
        {"uri": f"mysql://ada:{PRIVATE}@db/runs", "failure": f"wrong: {PRIVATE}"},
        f"postgresql://ada:a/b#c@{PRIVATE}@db:5432/runs",
        f"https://{PRIVATE}@git.example/repository",
        f"https://store.example/data.csv?sig={PRIVATE}",
        f"https://chat.example/services/T0/{PRIVATE}",
        f"ada:{PRIVATE}@tcp(db)/runs",
        f"Server=db;Uid=ada;Pwd={PRIVATE};",
        f"upload --api-key {PRIVATE} --quiet",
        f"Client(user='ada', password='one {PRIVATE}')",
        f'{{"token": "{PRIVATE}"}}',
        f"Authorization: Bearer {PRIVATE}{PRIVATE}",
        f"hf_{PRIVATE * 6}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{PRIVATE}",
        f"sqlite:////home/{PRIVATE}/mlflow.db",
        f"file:///home/{PRIVATE}/mlruns",
        f"/home/{PRIVATE}/job/net.py:Net",
        f"/home/{PRIVATE} (old, 2)/data.csv",
        f"cannot read '/home/My {PRIVATE} folder/data.csv': it is gone",
        f"cache=/home/{PRIVATE}/cache,/srv/{PRIVATE}/more",
        f"C:\\Users\\{PRIVATE}\\data.csv",
        f"in \\\\{PRIVATE}\\share\\data.csv",
        f"~/{PRIVATE}/data.csv",
        {f"/home/{PRIVATE}/a.csv": 1},
        [Path(f"/home/{PRIVATE}/a.csv")],
    ],
    ids=str,
)
def test_secrets_and_folders_go(value):
    assert PRIVATE not in json.dumps(redact(value))


@pytest.mark.parametrize(
    "value",
    [
        {"tokenizer": "distilbert/distilgpt2", "pad_token": "<pad>", "max_tokens": 512, "num_key_value_heads": 2},
        {"key": "scores.validation.loss", "sort_key": "length", "password_strength": 0.25, "use_auth": True},
        {"hooks": {"webhook": {"type": "mine.py:Notify", "every": "1 epoch"}}, "hooks.webhook.every": "1 epoch"},
        ["data/train/iris.csv", "../iris.csv", "N/A", "km/h and m/s", "1/2/2024", "a / b", "</b>", "s3://bucket/a.csv"],
        ["hf_finetune_of_the_large_model", "Basic training", "at 10:30", "activations.hidden:3", "layers.*<dense>.*"],
    ],
    ids=str,
)
def test_ordinary_settings_stay(value):
    assert redact(value) == value


def test_the_host_and_the_name_of_a_file_stay():
    assert redact("mysql://ada:pw@db/runs, in /home/ada/net.py") == "mysql://***@db/runs, in …/net.py"
    assert redact("it was hunter2", {"password": "hunter2"}) == "it was ***"


@given(st.text("ab/\\:@=' \"-.\n", max_size=40), st.text("ab/:@#?%&=", max_size=10))
def test_a_password_in_an_address_goes_whatever_it_is_and_follows(before, rest):
    assert PRIVATE not in redact(f"{before} mysql://ada:{rest}{PRIVATE}{rest}@db/runs")
