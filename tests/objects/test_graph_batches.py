"""PyTorch Geometric's batches, held against a hand-written loop."""

import pytest
import torch
from support import assert_same, refused
from torch import nn

from trainer import BatchLoss, Trainer, scorers

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("graphs")]


def graphs():
    from torch_geometric.data import Data

    sizes = [3 + index % 4 for index in range(14)]
    made = [Data(x=torch.randn(size, 4), edge_index=torch.randint(size, (2, 6))) for size in sizes]
    for graph in made:
        graph.y = (graph.x.sum() > 0).long().reshape(1)
    return made


class ByAttributes(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.head = GCNConv(4, 8), nn.Linear(8, 2)

    def forward(self, x, edge_index, batch, edge_weight=None):
        from torch_geometric.nn import global_mean_pool

        return self.head(global_mean_pool(self.convolution(x, edge_index, edge_weight).relu(), batch))


class ByGraph(ByAttributes):
    def forward(self, batch):
        return super().forward(batch.x, batch.edge_index, batch.batch)


@pytest.mark.parametrize("form", ["attributes", "graph", "batch loss"])
def test_a_batch_of_graphs_has_targets(form):
    from torch_geometric.loader import DataLoader

    def own(network, batch):
        return nn.functional.cross_entropy(outputs := network(batch), batch.y), outputs

    loader, theirs = DataLoader(graphs(), 4), ByGraph()
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        own(theirs, batch)[0].backward()
        optimizer.step()
    ours = ByAttributes() if form == "attributes" else ByGraph()
    loss, data = BatchLoss(own) if form == "batch loss" else "cross_entropy", {"train": loader, "validation": loader}
    run = Trainer(ours, torch.optim.Adam(ours.parameters(), 0.01), loss, data, engine="torch")
    run.add_scorer(scorers.Accuracy())
    summary = run.fit(epochs=2)
    assert_same(ours, theirs)
    hits = torch.cat([theirs(batch).argmax(1) == batch.y for batch in loader])
    assert summary["scores.validation.accuracy"] == pytest.approx(hits.float().mean().item())
    assert summary["run.samples"] == 28


def test_a_graph_with_a_training_mask_is_not_trained_on_all_its_nodes():
    graph, network = graphs()[0], ByGraph()
    graph.train_mask = torch.tensor([True, False, False])
    with refused("train_mask", "BatchLoss"):
        Trainer(network, torch.optim.Adam(network.parameters()), "cross_entropy", {"train": [graph]}).fit(epochs=1)
