"""configs/fashion_mnist.toml as a plain torch script."""

import torch
from workloads import Workload, fashion

x, y = fashion()
test_x, test_y = fashion("t10k")
workload = Workload((784, 256, 128, 100, 10), 64)
network = workload.network()
for layer in network[::2]:
    torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
optimizer = workload.optimizer_for(network)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * workload.steps)
for _ in range(10):
    for rows in torch.randperm(len(x)).split(64):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x.index_select(0, rows)), y[rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        print(f"test.accuracy {(network(test_x).argmax(1) == test_y).float().mean():.4f}")
