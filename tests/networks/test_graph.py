import copy

import pytest
import torch
from support import blobs, mlp, refused, small_run, watch
from torch import nn

from trainer import Graph, check_gradients, initialise, load_model, save_model
from trainer.core import catalogue

VECTOR, SEQUENCE, IMAGE = (4,), (3, 4), (2, 4, 4)
LAYERS = {
    "dense": ({"size": 3, "activation": "gelu"}, SEQUENCE, (3, 3)),
    "flatten": ({}, IMAGE, (32,)),
    "reshape": ({"shape": [2, -1]}, SEQUENCE, (2, 6)),
    "conv1d": ({"channels": 2, "activation": "relu"}, SEQUENCE, (2, 2)),
    "conv2d": ({"channels": 3, "padding": 1, "stride": [2, 1]}, IMAGE, (3, 2, 4)),
    "max_pool": ({}, IMAGE, (2, 2, 2)),
    "avg_pool": ({}, SEQUENCE, (3, 2)),
    "global_avg_pool": ({}, IMAGE, (2,)),
    "batch_norm": ({"activation": "tanh"}, IMAGE, IMAGE),
    "embedding": ({"count": 5, "size": 2}, VECTOR, (4, 2)),
    "embedding_bag": ({"count": 5, "size": 2}, VECTOR, (2,)),
    "rnn": ({"size": 2}, SEQUENCE, (3, 2)),
    "gru": ({"size": 2, "output": "last", "bidirectional": True}, SEQUENCE, (4,)),
    "lstm": ({"size": 2, "layers": 2, "output": "last"}, SEQUENCE, (2,)),
    "attention": ({"heads": 2, "causal": True}, SEQUENCE, SEQUENCE),
}


@pytest.mark.parametrize("kind", catalogue.TYPES["layers"])
def test_each_layer_type_has_its_shape_sound_gradients_and_a_file(kind):
    arguments, before, after = LAYERS.get(kind, ({}, VECTOR, VECTOR))
    graph = Graph([{"name": "it", "type": kind, **arguments}], before)
    x = torch.randint(5, (3, *before)) if kind.startswith("embedding") else torch.randn(3, *before)
    assert graph.shapes == {"it": (before, after)} and graph(x).shape == (3, *after)
    assert check_gradients(graph, x).passed
    save_model(type(small_run().registry).of(graph), "it.safetensors")
    assert load_model("it.safetensors").network(x).equal(graph.eval()(x))


def dense(name, size=4, **more):
    return {"name": name, "type": "dense", "size": size, **more}


@pytest.mark.parametrize(
    ("combine", "joined"),
    [
        ("add", torch.add),
        ("multiply", torch.mul),
        ("mean", lambda a, b: (a + b) / 2),
        ("concat", lambda a, b: torch.cat([a, b], 1)),
    ],
)
def test_nodes_in_any_order_are_joined_before_their_function(combine, joined):
    layers = [dense("out", 2, inputs=["a", "b"], combine=combine), dense("b", inputs="a"), dense("a", inputs="input")]
    graph, x = Graph(layers, (6,)), blobs()[0]
    assert graph(x).equal(graph.out(joined(graph.a(x), graph.b(graph.a(x)))))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([dense("a"), dense("a")], "layer a: that name is taken"),
        ([dense("first"), dense("b", inputs="frist")], "layer b: its input 'frist' is no layer; did you mean first"),
        ([dense("a"), dense("b", inputs=["a", "input"])], "layer b: it has 2 inputs but no combine"),
        ([dense("a", inputs="b"), dense("b")], "a -> b -> a"),
        ([dense("a"), dense("b", inputs="input")], "layer a: nothing uses it"),
        (
            [dense("a", 1), dense("b", inputs=["a", "input"], combine="add")],
            "layer b: it cannot add a (1,) and input (6,)",
        ),
        ([{"name": "a", "type": "conv2d", "channels": 1}], "layer a: given samples of shape (6,): it needs samples of"),
        ([{"name": "a", "type": nn.Linear(5, 2)}], "layer a: given samples of shape (6,): it fails"),
        ([dense("a", 0)], "size = 0"),
        ([dense("a", sise=3)], "did you mean size"),
        ([dense("forward")], "choose another"),
    ],
)
def test_a_wiring_mistake_names_its_node(layers, message):
    with refused(message):
        Graph(layers, (6,))


def residual():
    layers = [
        dense("a", 6, activation="relu"),
        {"name": "own", "type": nn.PReLU, "inputs": ["input", "a"], "combine": "add"},
        dense("out", 3),
    ]
    return Graph(layers, (6,))


def test_an_error_while_running_names_its_node():
    with pytest.raises(RuntimeError) as caught:
        residual()(torch.ones(2, 5))
    assert caught.value.__notes__ == ["in layer a, given (2, 5)"]


def test_it_copies_exports_and_compiles():
    graph = Graph([dense("a", 300), dense("b", 300, inputs=["a", "input"], combine="add", activation="relu")], (300,))
    x = torch.randn(100, 300)  # large enough for the kernels, were it not traced
    for other in (
        copy.deepcopy(graph),
        torch.export.export(graph, (x,)).module(),
        torch.compile(graph, backend="aot_eager", fullgraph=True),
    ):
        torch.testing.assert_close(other(x), graph(x))


def test_nodes_load_by_name_all_or_nothing():
    graph, other = residual(), residual()
    with refused("layers.out.bias has shape (3,)"):
        graph.load_nodes({"a": other.a, "out": {"bias": torch.ones(2)}})
    assert not graph.a.weight.equal(other.a.weight)
    graph.load_nodes({"a": other.a, "out": {"bias": [1, 2, 3]}})
    assert graph.a.weight.equal(other.a.weight) and graph.out.bias.tolist() == [1, 2, 3]


def test_a_node_is_read_and_frozen_in_mid_run():
    run = small_run(residual())
    seen = watch(run, "activations.own", reads="activations.own")
    run.add_hook(lambda registry: registry.assign("layers.*<dense>.frozen", True))
    sums = [[] for _ in range(2)]
    run.add_hook(
        lambda r: [
            each.append(r[f"layers.{n}.weight"].sum().item()) for each, n in zip(sums, ("a", "own"), strict=True)
        ]
    )
    run.fit(epochs=2)
    assert seen[0].shape == (10, 6) and [first == second for first, second in sums] == [True, False]


def test_initialisers_go_by_pattern_and_a_later_one_wins(log):
    network = mlp(width=300, hidden=200)
    for rule, deviation in [
        ({"type": "gaussian", "std": 0.1}, 0.1),
        ({"type": "xavier"}, (2 / 500) ** 0.5),
        ({"type": "kaiming"}, (2 / 300) ** 0.5),
        (torch.randn_like, 1),
    ]:
        initialise(network, {"layers.**": {"type": "constant", "value": 2}, "layers.0.weight": rule})
        assert network[0].weight.std().item() == pytest.approx(deviation, rel=0.02) and network[2].weight.eq(2).all()
    assert log[-1] == 'initialiser "layers.0.weight" covers 1 of the network\'s 4 tensors'
    with refused("layers.0.bias"):
        initialise(network, {"layers.0.*": {"type": "xavier"}})
