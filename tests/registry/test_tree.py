import pytest
import torch
from support import mlp, refused, small_run
from torch import nn

from trainer import Registry


def test_a_wrong_key_suggests_the_nearest():
    with refused("no key optimizer.lrr", "did you mean optimizer.lr"):
        small_run().registry["optimizer.lrr"]
    with pytest.raises(KeyError):
        Registry()["x"]


def test_one_value_needs_one_match():
    registry = Registry({"a": {"b": 1, "c": 2}})
    assert registry["a.b*"] == 1
    with refused("a.b, a.c", "select"):
        registry["a.*"]


def test_in_a_run_new_keys_go_only_under_shared_and_scores():
    registry = small_run().registry
    registry["shared.a.b"] = registry["scores.mine.x"] = 1
    for key in ("optimizer.rate", "other.x", "layers.0.x"):
        with refused("new keys go under shared. and scores."):
            registry[key] = 1
    for key in ("run", "shared", "layers.0"):
        with refused("cannot be replaced"):
            registry[key] = 1
    with refused("shared.a.b is a value"):
        registry["shared.a.b.c"] = 1


def test_typed_and_read_only_entries():
    registry = Registry()
    registry.declare("a.count", 1, int)
    registry.declare("a.fixed", 1, read_only=True)
    registry["a.count"] = 2
    with refused("a.count = 'x'", "integer"):
        registry["a.count"] = "x"
    with refused("a.fixed is read-only"):
        registry.assign("a.*", 5)
    assert registry["a"] == {"count": 2, "fixed": 1}


def test_a_module_is_seen_live_under_its_state_dict_names():
    network = nn.Sequential(mlp(nn.BatchNorm1d(9), nn.Dropout(0.5)), nn.Linear(3, 2))
    registry = Registry.of(network)
    tensors = registry.select("layers.**.{*<parameter>,*<buffer>}")
    assert list(tensors) == [f"layers.{key}" for key in network.state_dict()]
    assert registry.assign("layers.**<dropout>.p", 0.1) == ["layers.0.2.p"] and network[0][2].p == 0.1
    weight = network[1].weight
    registry["layers.1.weight"] = torch.ones(2, 3)
    assert network[1].weight is weight and weight.sum() == 6
    network[1] = nn.Linear(3, 4)
    assert registry["layers.1.weight"] is network[1].weight
    registry["layers.1.frozen"] = True
    assert list(registry.select("layers.**<dense,frozen>")) == ["layers.1"] and not network[1].bias.requires_grad
    assert (
        list(registry.select("layers.**<batch_norm>"))
        == list(registry.select("layers.**<BatchNorm1d>"))
        == ["layers.0.1"]
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layers.0.weight", torch.ones(6), "shape (9, 6), not (6,)"),
        ("layers.1.p", 2, "less than or equal to 1"),
        ("layers.0.in_features", 3, "read-only"),
        ("optimizer.lr", -1, "greater than or equal to 0"),
        ("optimizer.lr", float("nan"), "finite"),
        ("optimizer.lr", True, "a number"),
        ("optimizer.betas", [0.9, 1.5], "less than 1"),
        ("run.step", 3, "read-only"),
    ],
)
def test_a_bad_value_is_refused(key, value, message):
    with refused(message):
        small_run(mlp(nn.Dropout())).registry[key] = value


def test_other_spellings_are_tried_only_when_a_name_is_absent():
    assert list(Registry.of(mlp()).select("layers.*.weights")) == ["layers.0.weight", "layers.2.weight"]
    assert small_run().registry["optimiser.lr"] == 0.01
    registry = Registry({"a": {"weight": 1}})
    assert registry["a.weights"] == 1
    registry["a"]["weights"] = 2
    assert registry["a.weights"] == 2 and registry.select("*.weights") == {"a.weights": 2}


def test_a_star_that_misses_nested_layers_points_to_two():
    with refused("did you mean layers.**.weight"):
        Registry.of(nn.Sequential(mlp())).assign("layers.*.weight", 0)


def test_any_optimizer_is_seen_live():
    network = mlp()
    groups = [{"params": network[0].parameters()}, {"params": network[2].parameters(), "lr": 0.2, "name": "head"}]
    optimizer = torch.optim.NAdam(groups, lr=0.1)
    registry = Registry.of(optimizer)
    registry["optimizer.lr"] = 0.01
    registry["optimizer.groups.head.weight_decay"] = 0.5
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.01, 0), (0.02, 0.5)]
    optimizer.param_groups[0]["lr"] = 0.04
    assert registry["optimizer.lr"] == 0.04 and registry["optimizer.groups.head.current_lr"] == 0.02


def test_a_tree_that_contains_itself_is_refused():
    tree = {}
    tree["again"] = tree
    with refused("contain itself"):
        Registry(tree).select("**")
