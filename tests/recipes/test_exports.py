"""An export agrees with its model wherever it gives an answer, and holds nothing private."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import COMMAND, ROOT, command, mlp, refused, small_run
from tokenizers import Tokenizer, models
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from trainer import Model, RunError, Trainer, export_model, load_model
from trainer.data.preprocessing.pipeline import Pipeline

FORMATS = [pytest.param("onnx", marks=pytest.mark.long), "torch"]
TOKENS = torch.arange(24).reshape(3, 8) % 11


def opened(format):
    """The file `out` as a function of its inputs, and its lists."""
    if format == "onnx":
        session = onnxruntime.InferenceSession("out")
        names, lists = [each.name for each in session.get_inputs()], session.get_modelmeta().custom_metadata_map
        return lambda *given: torch.from_numpy(
            session.run(None, dict(zip(names, map(np.asarray, given), strict=True)))[0]
        ), lists
    with open("out", "rb") as file:
        return torch.export.load(file, extra_files=(lists := {"categories": ""})).module(), lists


class Paced(nn.Module):
    def __init__(self, pace):
        super().__init__()
        self.embedding, self.pace = nn.Embedding(11, 3), pace

    def forward(self, tokens):
        return self.embedding(tokens).mean(1) * self.pace(*tokens.shape)


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("pace", "taken"),
    [
        (lambda rows, length: 1, range(1, 31)),
        (lambda rows, length: 1 if length <= 16 else 2, range(1, 17)),
        (lambda rows, length: 1 if length > 4 else 2, range(5, 31)),
        (lambda rows, length: 2 if length == 21 else 1, [8]),
        (lambda rows, length: 2 if length == 1 else 1, [8]),
        (lambda rows, length: 2 if length % 2 else 1, [8]),
    ],
)
def test_each_length_is_right_or_turned_down(pace, taken, format):
    export_model(network := Paced(pace), "out", format, example=TOKENS)
    run, answered = opened(format)[0], []
    for length in range(1, 31):
        tokens = torch.randint(11, (2, length))
        try:
            result = run(tokens)
        except Exception:
            continue
        torch.testing.assert_close(result, network(tokens).detach())
        answered.append(length)
    assert set(taken) <= set(answered)


@pytest.mark.long
def test_a_branch_on_the_number_of_rows_leaves_no_onnx_file():
    with pytest.raises(RunError, match="on 21 rows"):
        export_model(Paced(lambda rows, length: 2 if rows > 20 else 1), "out", "onnx", example=TOKENS)
    assert not os.listdir()


def test_an_onnx_file_that_cannot_be_checked_is_not_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with refused("pip install onnxruntime"):
        export_model(mlp(), "out", "onnx", example=torch.zeros(2, 6))
    assert not os.listdir()


def test_tiny_predictions_are_checked_too():
    class Tiny(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2e-6 if torch.compiler.is_exporting() else 1e-6)

    with pytest.raises(RunError, match="differs from predict"):
        export_model(Tiny(6, 1), "out", "torch", example=torch.ones(2, 6))


def test_half_precision_weights_are_exported_in_float32():
    network, rows = mlp().bfloat16(), torch.randn(4, 6)
    export_model(network, "out", "torch", example=rows)
    assert network[0].weight.dtype is torch.bfloat16
    torch.testing.assert_close(opened("torch")[0](rows), network.float()(rows).detach())


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_has_no_path_and_no_row_of_the_example(format):
    rows = torch.randn(5, 6)
    export_model(mlp(), "out", format, example=rows)
    content = Path("out").read_bytes()
    assert not [each for each in (sys.prefix, str(ROOT), os.getcwd()) if f"{each}/".encode() in content]
    assert rows[0].numpy().tobytes() not in content


def table_model(table, loss, *steps, first=()):
    table.write_csv("t.csv")
    tables = {
        "data": {"train": {"path": "t.csv", "target": "y"}},
        "preprocess": list(steps),
        "layers": [*first, {"type": "dense", "size": 1}],
    }
    Trainer.from_config(tables | {"loss": {"type": loss}, "optimizer": {"type": "sgd"}}, out="run").fit(steps=3)
    return load_model("run").predict("t.csv").values


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_lists_only_the_categories_that_its_model_uses(format):
    doctors = ["Adams", "Baker", "Clark", "Clark", "Davis", "Davis", "Adams", None, None]
    wanted = table_model(
        pl.DataFrame({"doctor": doctors, "y": np.arange(9.0)}), "squared_error", first=[{"type": "columns"}]
    )
    command("export", "run", "--format", format, "--out", "out")
    run, lists = opened(format)
    listed = json.loads(lists["categories"])["doctor"]
    assert listed == ["Adams", "Clark", "Davis"] and b"Baker" not in Path("out").read_bytes()
    codes = [-1 if each is None else listed.index(each) if each in listed else len(listed) for each in doctors]
    torch.testing.assert_close(run(torch.tensor(codes)[:, None]), wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_long_numbers_keep_their_digits(format):
    table = pl.DataFrame({"x": 1_700_000_000 + np.arange(40), "y": 5e9 + np.arange(40.0) ** 2 / 100})
    wanted = table_model(table, "squared_error", {"type": "standardise"}, {"type": "standardise", "on": "targets"})
    command("export", "run", "--format", format, "--out", "out")
    result = opened(format)[0](torch.tensor(table["x"].to_list(), dtype=torch.float64)[:, None])
    assert len(result.unique()) == 40
    torch.testing.assert_close(result, wanted, rtol=0, atol=1e-4)


def test_a_model_of_counts_is_exported_with_its_link():
    x, network = torch.randn(30, 6), nn.Linear(6, 1)
    (run := small_run(network, loss=nn.PoissonNLLLoss(), data={"train": (x, torch.ones(30, 1))})).fit(steps=1)
    export_model(Model.of(run.registry), "out", "torch")
    torch.testing.assert_close(opened("torch")[0](x), network(x).exp().detach())


@pytest.mark.long
def test_a_full_disk_is_an_error_and_leaves_nothing():
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    small_run(out="run").fit(steps=1)
    words = [*COMMAND, "export", "run", "--format", "torch", "--out", "out"]
    done = subprocess.run(words, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot write out" in done.stderr and os.listdir() == ["run"]


def language_model(dtype=torch.float32):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes)).to(dtype).save_pretrained("base")
    words = models.WordLevel({str(number): number for number in range(11)}, "0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), unk_token="0").save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained(Path("base").resolve())


@pytest.mark.filterwarnings("ignore:.*tie")  # peft's, on making these adapters
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_a_folder_gives_the_outputs_of_an_adapter_on_tied_weights(adapter, dtype):
    network = get_peft_model(language_model(dtype), LoraConfig(r=2, **adapter)).eval()
    for parameter in (each for each in network.parameters() if each.requires_grad):
        parameter.data.normal_(0, 0.3)
    export_model(network, "tuned", "hf")
    with torch.no_grad():
        result, wanted = (
            each(TOKENS).logits for each in (AutoModelForCausalLM.from_pretrained("tuned"), network.float())
        )
    torch.testing.assert_close(result, wanted, rtol=0, atol=1e-5)
    assert AutoTokenizer.from_pretrained("tuned").convert_tokens_to_ids("7") == 7
    assert not [file for file in Path("tuned").iterdir() if os.getcwd().encode() in file.read_bytes()]


def test_a_network_that_its_config_does_not_describe_leaves_no_folder():
    network = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1))
    network.transformer.h[0].mlp.act = nn.Sigmoid()
    with pytest.raises(RunError, match="outputs differ"):
        export_model(network, "tuned", "hf")
    assert not os.listdir()


def test_a_tokenizer_that_lacks_the_networks_new_tokens_is_refused():
    (network := language_model()).resize_token_embeddings(13, mean_resizing=False)
    with refused("gained tokens", "--tokenizer"):
        export_model(network, "tuned", "hf")
    export_model(network, "tuned", "hf", tokenizer="base")


def test_a_classifier_keeps_its_labels_and_loses_its_keys():
    config = BertConfig(vocab_size=11, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1)
    config.update({"api_key": "K3Y-42", "corpus": os.getcwd() + "/text"})
    export_model(Model(BertForSequenceClassification(config), Pipeline(), ["ham", "spam"]), "tuned", "hf")
    assert AutoModelForSequenceClassification.from_pretrained("tuned").config.id2label == {0: "ham", 1: "spam"}
    assert not {"api_key", "corpus"} & json.loads(Path("tuned/config.json").read_text()).keys()
