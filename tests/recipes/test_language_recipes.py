"""The fine-tuning and LoRA recipes, on a tiny model that is made here, with the tokenizers that users bring."""

import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import CONFIGS, assert_same, refused, weights

from trainer import Trainer

WORDS = ["?", "<pad>", ".", "<stop>", "<go>", "owls", "hunt", "at", "night", "mice", "hide"]
STOP = WORDS.index("<stop>")
SENTENCES = ["owls hunt at night .", "mice hide .", "mice hide <stop> owls hunt ."]
TOKENIZERS = {
    "no pad token": {},
    "its own pad token": {"pad_token": "<pad>"},
    "pads with the end token": {"pad_token": "<stop>"},
    "pads on the left": {"pad_token": "<stop>", "padding_side": "left"},
    "appends the end token": {"template": "$A <stop>"},
    "appends and pads with it": {"template": "$A <stop>", "pad_token": "<stop>"},
    "has a start token": {"template": "<go> $A"},
}


def save_tokenizer(folder="base", template="$A", **special):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = [(word, WORDS.index(word)) for word in ("<stop>", "<go>")]
    words.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=marks)
    special = {"eos_token": "<stop>", "unk_token": "?"} | special
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(Path(folder).resolve())


def save_model(folder, dtype):
    """Its weights are multiples of 1/256, which every type holds exactly."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(WORDS), **sizes, initializer_range=0.2)
    )
    for parameter in model.parameters():
        parameter.detach().mul_(256).round_().clamp_(-256, 256).div_(256)
    model.to(dtype).save_pretrained(folder)
    return save_tokenizer(folder)


def text_file(text, encoding="utf-8"):
    (path := Path("text.txt").resolve()).write_text(text, encoding)
    return path


def recipe(name, folder, **more):
    settings = {"network.name": folder, "data.train.tokenizer": folder}
    settings["data.train.path"] = str(text_file(" ".join(SENTENCES * 20)))
    if name == "finetune":
        settings |= {"run.frozen": None, "optimizer.groups": None, "hooks.autosave": None}
    return Trainer.from_config(CONFIGS / f"{name}.toml", settings | more, out=None)


def sentences(*arguments):
    return runpy.run_path(str(CONFIGS / "lora.py"))["sentences"](*arguments)


def passages(*arguments):
    return runpy.run_path(str(CONFIGS / "language.py"))["Passages"](*arguments)


def spelt(tokens):
    return " ".join(WORDS[token] for token in tokens)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_sentence_is_taught_with_one_end_token_and_without_its_padding(name):
    (batch,) = sentences(text_file(" ".join(SENTENCES), "utf-8-sig"), save_tokenizer(**TOKENIZERS[name]))
    start = "<go> " if name == "has a start token" else ""
    is_taught = batch["labels"] != -100
    taught = [spelt(labels[mask]) for labels, mask in zip(batch["labels"], is_taught, strict=True)]
    assert sorted(taught) == sorted(f"{start}{sentence} <stop>" for sentence in SENTENCES)
    assert batch["attention_mask"].bool().equal(is_taught) and is_taught[:, 0].all() and not is_taught.all()
    assert batch["input_ids"][is_taught].equal(batch["labels"][is_taught])


@pytest.mark.parametrize("name", ["no pad token", "appends and pads with it"])
@pytest.mark.parametrize("length", [2, 4, 5, 8, 100])
def test_passages_teach_each_token_once_and_then_the_end_token(name, length):
    text = " ".join(SENTENCES)
    rows = passages(text_file(text, "utf-8-sig"), save_tokenizer(**TOKENIZERS[name]), length)
    predicted = [rows[row]["labels"][1:] for row in range(len(rows))]
    assert all(labels[0] != -100 for labels in predicted)
    assert (
        spelt([rows[0]["input_ids"][0], *(each for each in torch.cat(predicted) if each != -100)]) == f"{text} <stop>"
    )


def test_an_empty_text_or_a_tokenizer_without_an_end_token_is_refused():
    for read in (sentences, passages):
        with refused("has no text"):
            read(text_file(" \n"), save_tokenizer())
    with refused("has no end token"):
        sentences(text_file("mice hide ."), save_tokenizer("other", eos_token=None))


@pytest.mark.parametrize("name", ["finetune", "lora"])
def test_a_half_precision_checkpoint_learns_as_one_in_float32(name):
    runs = [recipe(name, save_model(str(dtype), dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    before = weights(runs[0])
    for run in runs:
        run.fit(steps=3)
        assert_same(run, runs[0])
    assert any(not tensor.equal(before[key]) for key, tensor in weights(runs[0]).items())


@pytest.mark.long
def test_a_model_that_is_tuned_with_lora_learns_to_stop():
    run = recipe("lora", save_model("base", torch.bfloat16), **{"optimizer.lr": 0.02, "run.epochs": 10})
    prompt = torch.tensor([[WORDS.index(word) for word in SENTENCES[0].split()]])

    def next_token():
        return run.registry["network.self"](input_ids=prompt).logits[0, -1].argmax()

    assert next_token() != STOP
    run.fit()
    assert next_token() == STOP
