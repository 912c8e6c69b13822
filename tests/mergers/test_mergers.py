import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CONFIGS, FASHION, assert_same, blobs, mlp, needs_fashion, refused, weights
from torch import nn

from trainer import Registry, Trainer, mergers
from trainer.mergers import AverageMerger, MaxMerger, Merger, MultiMerger, WeightedMerger, align


def filled(value):
    network = mlp()
    Registry.of(network).assign("layers.**<parameter>", value)
    return network


def values(network):
    return [tensor.unique().tolist() for tensor in network.parameters()]


def test_the_average_goes_into_the_first_until_the_entry_is_removed(log):
    a, b, merger = filled(1), filled(5), AverageMerger()
    merger.add_entry("layers.*.weights")
    merger.merge(a, b)
    assert (values(a), values(b)) == ([[3], [1], [3], [1]], [[5]] * 4)
    merger.remove_entry("layers.*.weights")
    merger.merge(a, b)
    assert values(a) == [[3], [1], [3], [1]] and "no entries" in log[-1]


def test_weights_3_and_8():
    a, b = filled(1), filled(9)
    WeightedMerger(3, 8).add_entry("layers.*.weights").merge(a, Registry.of(b))
    assert values(a)[0] == [pytest.approx(75 / 11)] and values(b) == [[9]] * 4


def test_a_merger_for_each_set_of_patterns_and_one_of_the_users():
    class Median(Merger):
        def combine(self, tensors):
            return torch.stack(tensors).median(0).values

    a = filled(1)
    MultiMerger(MaxMerger().add_entry("layers.0.*"), {"layers.*.bias": Median()}).merge(a, filled(2), filled(9))
    assert values(a) == [[9], [2], [1], [2]]


def merged(merger, *tensors):
    registries = [Registry({"w": torch.as_tensor(tensor).clone()}) for tensor in tensors]
    merger.add_entry("w").merge(*registries)
    return registries[0]["w"]


@given(
    st.lists(st.integers(-5, 9), min_size=2, max_size=6).filter(sum),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_the_mean_is_rounded_once_and_copies_merge_to_themselves(shares, dtype):
    tensors = torch.randn(len(shares), 50).to(dtype)
    exact = torch.tensor(shares).double() @ tensors.double() / sum(shares)
    torch.testing.assert_close(
        merged(WeightedMerger(*shares), *tensors).double(), exact, rtol=torch.finfo(dtype).eps / 1.99, atol=2e-5
    )
    tensors[0, :2] = torch.tensor([math.inf, -math.inf])
    assert merged(AverageMerger(), *[tensors[0]] * len(shares)).equal(tensors[0])
    assert merged(WeightedMerger(*shares), *[tensors[0, 2:]] * len(shares)).equal(tensors[0, 2:])


def test_counts_are_never_blended_and_a_weight_of_zero_is_honoured():
    assert merged(AverageMerger(), [1], [9]).tolist() == [1]
    assert merged(AverageMerger(), [False], [True]).tolist() == [False]
    assert merged(WeightedMerger(0, 2), [math.nan], [0.1]).equal(torch.tensor([0.1]))


def test_all_problems_are_listed_before_anything_changes():
    a, other = filled(1), nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4, bias=False))
    merger = WeightedMerger(1, -2, 1).add_entry("layers.**").add_entry("layers.9.weight")
    with refused(
        "3 weights for 2",
        "sum to zero",
        "no key layers.9.weight",
        "has no layers.2.bias",
        "(3, 9) in network 1 but (4, 9)",
    ):
        merger.merge(a, other)
    assert values(a) == [[1]] * 4


def test_slerp_follows_the_arc():
    assert merged(mergers.SlerpMerger(1 / 3), [2.0, 0.0], [0.0, 2.0]).tolist() == pytest.approx([math.sqrt(3), 1])
    assert merged(mergers.SlerpMerger(), [1.0, 0.0], [3.0, 0.0]).tolist() == [2, 0]


def test_task_arithmetic_and_ties_on_a_worked_example():
    base = Registry({"w": torch.ones(4)})
    tuned = 1 + torch.tensor([[4.0, -3, 0.1, 0], [2, 0.2, 0, -5], [-1, 0.5, 0, 0]])
    assert merged(mergers.TaskArithmeticMerger(base, [1, -1, 0], 0.5), *tuned).tolist() == pytest.approx(
        [2, -0.6, 1.05, 3.5]
    )
    assert merged(mergers.TiesMerger(base, density=0.5), *tuned).tolist() == pytest.approx([4, -2, 1, -4])
    with refused("needs the base"):
        merged(mergers.TiesMerger(), *tuned)


def test_dare_drops_at_its_rate_and_keeps_the_expectation():
    def change(seed):
        return merged(
            mergers.DareMerger(Registry({"w": torch.zeros(40_000)}), density=0.25, seed=seed),
            torch.ones(40_000),
            torch.zeros(40_000),
        )

    assert change(0).unique().tolist() == [0, 4] and change(0).mean() == pytest.approx(1, abs=0.03)
    assert change(0).equal(change(0)) and not change(0).equal(change(1))


def test_a_soup_keeps_a_network_only_if_the_score_improves():
    networks = [filled(value) for value in (90, 3, 6, 4.5)]
    soup, kept = mergers.greedy_soup(networks, lambda network: abs(values(network)[0][0] - 5), mode="min")
    assert (kept, values(soup)[0], values(networks[3])[0]) == ([3, 2], [5.25], [4.5])


def test_statistics_are_those_of_the_data():
    network, x = mlp(nn.Dropout(), nn.BatchNorm1d(9)), blobs()[0]
    mergers.recompute_statistics(network, x.split(16))
    torch.testing.assert_close(network[2].running_mean, network[0](x).mean(0).detach())
    assert network[2].momentum == 0.1 and network[1].training


def test_aligning_undoes_a_permutation_and_keeps_the_outputs():
    reference = mlp(nn.ReLU(), nn.Linear(9, 9), nn.Tanh())
    shuffled, x = copy.deepcopy(reference), blobs()[0]
    with torch.no_grad():
        for layer, following in ((shuffled[0], shuffled[2]), (shuffled[2], shuffled[4])):
            order = torch.randperm(9)
            layer.weight[:], layer.bias[:], following.weight[:] = (
                layer.weight[order],
                layer.bias[order],
                following.weight[:, order],
            )
    align(shuffled, reference)
    assert_same(shuffled, reference)
    other = mlp(nn.ReLU(), nn.Linear(9, 9), nn.Tanh(), seed=1)
    before, outputs = weights(other), other(x)
    align(other, reference)
    torch.testing.assert_close(other(x), outputs)
    assert not before["0.weight"].equal(other[0].weight)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (mlp(nn.BatchNorm1d(9)), "layers.1 is a BatchNorm1d"),
        (mlp(nn.Softmax(1)), "Softmax"),
        (mlp(hidden=5), "(5, 6, True)"),
    ],
)
def test_what_cannot_be_aligned_is_refused(network, message):
    with refused("cannot align", message):
        align(network, mlp())


@needs_fashion
@pytest.mark.long
def test_two_seeds_aligned_and_averaged_score_within_two_points_of_the_worse():
    layers = [
        {"type": "flatten"},
        *({"type": "dense", "size": n, "activation": a} for n, a in ((256, "relu"), (128, "relu"), (10, "none"))),
    ]
    settings = {"layers": layers, "initialisers": None, "optimizer.schedule": None, "data.folder": FASHION}
    runs = [Trainer.from_config(CONFIGS / "fashion_mnist.toml", settings | {"run.seed": seed}) for seed in (0, 1)]
    worse = min(run.fit(epochs=3)["scores.test.accuracy"] for run in runs)
    first, second = (run.registry["network.self"] for run in runs)
    align(second, first)
    AverageMerger().add_entry("layers.**").merge(first, second)
    assert runs[0].validate()["scores.test.accuracy"] > worse - 0.02
