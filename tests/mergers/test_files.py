import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_near, assert_same, command, config

from trainer import Registry, load_model
from trainer.mergers import as_merger, files


@pytest.fixture
def models():
    made = []
    for name in ("a", "b", "base"):
        made.append(
            {
                "x.weight": torch.randn(30, 7),
                "x.bias": torch.randn(7).bfloat16(),
                "count": torch.randint(9, ()),
                "empty": torch.ones(0),
            }
        )
        save_file(made[-1], f"{name}.safetensors", {"note": name})
    return made


@pytest.mark.parametrize("method", ["average", "max", "slerp", "task_arithmetic", "ties", "dare"])
def test_files_merge_as_networks_do(models, method, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_SIZE", 16)
    a, b, base = (Registry({f"layers.{key}": tensor for key, tensor in model.items()}) for model in models)
    merger = as_merger(method, None)
    (inner := merger.rules()[0][1]).base = base
    merger.merge(a, b)
    command(
        "merge",
        "a.safetensors",
        "b.safetensors",
        "--method",
        method,
        "--out",
        "c.safetensors",
        *["--base", "base.safetensors"] * inner.needs_base,
    )
    assert_same(load_file("c.safetensors"), models[0])
    assert safe_open("c.safetensors", "pt").metadata() == {"note": "a", "merged_by": "hooktrainer"}


def test_only_weights_and_a_dry_run(models):
    arguments = (
        "merge",
        "a.safetensors",
        "b.safetensors",
        "--weights",
        "3,8",
        "--only",
        "layers.*.weights",
        "--out",
        "c.safetensors",
    )
    lines = [line.split(maxsplit=1) for line in command(*arguments, "--dry-run").stdout.splitlines()]
    assert ["layers.x.weight", "weighted"] in lines and ["layers.x.bias", "kept from the first"] in lines
    assert not Path("c.safetensors").exists()
    command(*arguments)
    merged, (first, second) = load_file("c.safetensors"), (model["x.weight"] for model in models[:2])
    assert_near(merged["x.weight"], lambda dtype: (3 * first.to(dtype) + 8 * second.to(dtype)) / 11)
    assert_same(merged, models[0] | {"x.weight": merged["x.weight"]})


def test_a_failure_leaves_the_output_as_it_was(models):
    Path("bad.py").write_text(
        "from trainer.mergers import Merger\nclass Bad(Merger):\n    def combine(self, each): return each[0].sum()"
    )
    command("merge", "a.safetensors", "b.safetensors", "--out", "c.safetensors")
    before = sorted(os.listdir()), Path("c.safetensors").read_bytes()
    assert (
        "has shape"
        in command(
            "merge", "a.safetensors", "b.safetensors", "--method", "bad.py:Bad", "--out", "c.safetensors", code=2
        ).stderr
    )
    assert (
        [name for name in sorted(os.listdir()) if name != "__pycache__"],
        Path("c.safetensors").read_bytes(),
    ) == before


def test_run_folders_align_merge_score_and_load():
    path = config(example="digits")
    for seed in (0, 1):
        command("fit", path, "--set", f"run.seed={seed}", "--set", "run.epochs=8")
    command(
        "merge",
        "runs/001",
        *Path("runs/002/checkpoints").iterdir(),
        "--align",
        "--only",
        "layers.*<dense>.*",
        "--out",
        "m.safetensors",
    )
    assert json.loads(command("score", path, "m.safetensors", "--json").stdout)["scores.validation.accuracy"] > 0.94
    assert load_model("m.safetensors").labels == list(range(10))


@pytest.mark.long
@pytest.mark.pretrained
def test_a_sharded_hugging_face_model_loads_again():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.save_pretrained("a", max_shard_size="170MB")
    expected = {name: tensor + 0.01 for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02
    model.save_pretrained("b")
    command("merge", "a", "b", "--out", "merged")
    assert sorted(os.listdir("merged")) == sorted(os.listdir("a")) and len(list(Path("a").glob("*.safetensors"))) > 1
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged").state_dict(), expected)
