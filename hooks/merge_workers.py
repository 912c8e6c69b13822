"""The `merge` strategy: workers train apart, and merge their networks in rounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer import Hook, Registry, UsageError, intervals, keys
from trainer.hooks import priorities
from trainer.mergers import Merger, MultiMerger, as_merger


class MergeWorkers(Hook):
    """Merges the workers' networks. By default it averages them, by the samples that each saw in the round.

    `outer` makes an optimizer of some parameters. That optimizer takes the round's merged change as
    its gradient (DiLoCo; Douillard et al., 2023).
    """

    state_id = "MergeWorkers"
    scope = "worker"
    priority = priorities.MERGE_WORKERS
    always = ("resume", "stop")
    reads = writes = ("network.self",)

    def __init__(
        self,
        merger: Merger | str | Mapping[str, Any] | None = None,
        only: str | Sequence[str] | None = None,
        outer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None,
    ) -> None:
        self._by_samples = merger is None
        self._merger = as_merger(merger, only)
        self._make_outer = outer
        self._last_round = {"step": 0, "samples": 0, "workers": 0}  # the counts at its end
        self._start: dict[str, Tensor] = {}  # the weights then, if a merger or `outer` needs them
        self._outer: torch.optim.Optimizer | None = None
        self._before_preview: list[tuple[Tensor, Tensor]] = []  # each live tensor, and this worker's values of it

    def setup(self, registry: Registry) -> None:
        self._registry = registry
        self._workers = registry[keys.WORKERS]
        if self.when or any(interval.unit not in ("steps", "epochs") for interval in intervals(self.every)):
            raise UsageError(f'every = {self.every!r}: rounds are counted in steps or epochs, such as "50 steps"')
        count = self._workers.count
        rules = self._merger.rules()
        for _, merger in rules:
            merger.base = registry
        # One worker merges nothing, but its patterns are checked all the same.
        planner = self._merger if count > 1 else MultiMerger({pattern: Merger() for pattern, _ in rules})
        plan = planner.plan(*[registry] * max(2, count))
        paths_by_tensor = {id(registry[path]): path for path in plan}  # Tied weights are merged once.
        self._plan = {path: plan[path] for path in paths_by_tensor.values()}
        self._last_round["workers"] = self._last_round["workers"] or count
        if not self._start and (self._make_outer or any(merger.needs_base for merger in plan.values())):
            self._start = {path: _at_least_float32(registry[path]).clone() for path in self._plan}
        for _, merger in rules:
            merger.base = Registry(dict(self._start))
        if self._make_outer and self._outer is None:
            parameters = [start for path, start in self._start.items() if isinstance(registry[path], nn.Parameter)]
            self._outer = self._make_outer(parameters)
        self._workers.rounds = self

    def teardown(self, registry: Registry) -> None:
        self._workers.rounds = None
        del self._registry

    def invoke(self, registry: Registry) -> None:
        has_new_workers = self._last_round["workers"] != self._workers.count
        if not has_new_workers and ("resume" in registry[keys.DUE] or self.is_merged()):
            return
        with torch.no_grad():
            merged = self._merge_tensors()
            if self._outer:
                parameter_paths = [path for path in merged if isinstance(registry[path], nn.Parameter)]
                self._outer.zero_grad()
                for path in parameter_paths:
                    self._start[path].grad = self._start[path] - merged[path]
                self._outer.step()
                merged |= {path: self._start[path] for path in parameter_paths}
            for path, tensor in merged.items():
                registry[path].copy_(tensor)
        self.start_next_round()

    def _merge_tensors(self) -> dict[str, Tensor]:
        """Returns the merged tensors by path, and leaves the network as it is. All workers must call it."""
        workers = self._workers
        local = {}
        for path in self._plan:
            tensor = self._registry[path]
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                local[path] = _at_least_float32(tensor)
        if workers.count == 1:
            return {path: tensor.clone() for path, tensor in local.items()}
        merged: dict[str, Tensor] = {}
        for merger in dict.fromkeys(self._plan[path] for path in local):
            tensors = {path: tensor for path, tensor in local.items() if self._plan[path] is merger}
            shares = merger.shares(workers.count)
            if shares is None:
                merged |= self._gather_and_merge(tensors, merger)
            elif self._by_samples:
                samples = self._registry[keys.OWN_SAMPLES] - self._last_round["samples"]
                # In a round without steps, each worker counts as one sample.
                merged |= self._weighted_mean(tensors, samples + self.is_merged())
            else:
                merged |= self._weighted_mean(tensors, shares[workers.rank])
        return merged

    def _gather_and_merge(self, tensors: dict[str, Tensor], merger: Merger) -> dict[str, Tensor]:
        """Applies a merger that is not a weighted mean, and so needs every worker's tensors at once."""
        by_worker = [
            {path: tensor.to(tensors[path].device) for path, tensor in gathered.items()}
            for gathered in self._workers.gather(tensors)
        ]
        MultiMerger({tuple(tensors): merger}).merge(*(Registry(dict(each)) for each in by_worker))
        return by_worker[0]

    def _weighted_mean(self, tensors: dict[str, Tensor], weight: float) -> dict[str, Tensor]:
        """Averages over the workers in one flat all-reduce, whose last element sums their weights."""
        pieces = [tensor.reshape(-1) for tensor in tensors.values()]
        flat = torch.cat([*pieces, pieces[0].new_ones(1)])
        self._workers.all_reduce(flat.mul_(weight) if weight else flat.zero_())
        parts = flat[:-1].div_(flat[-1]).split([tensor.numel() for tensor in tensors.values()])
        return {path: part.view(tensor.shape) for (path, tensor), part in zip(tensors.items(), parts, strict=True)}

    # The next four methods are the protocol of `run.workers.rounds`, which documents them.

    def is_merged(self) -> bool:
        return self._last_round["step"] == self._registry[keys.STEP]

    def next_step(self) -> float:
        step = self._registry[keys.STEP]
        periods = [interval.size for interval in intervals(self.every) if interval.unit == "steps"]
        return min((step + period - step % period for period in periods), default=math.inf)

    def preview(self) -> None:
        registry = self._registry
        network = registry[keys.NETWORK]
        covered = {id(registry[path]) for path in self._plan}
        rest = [tensor for tensor in (*network.parameters(), *network.buffers()) if id(tensor) not in covered]
        with torch.no_grad():
            merged = {} if self.is_merged() else self._merge_tensors()
            self._before_preview = [(tensor, tensor.clone()) for tensor in (*map(registry.get, merged), *rest)]
            for path, tensor in merged.items():
                registry[path].copy_(tensor)
        self._workers.broadcast_tensors(rest)

    def discard_preview(self) -> None:
        with torch.no_grad():
            for tensor, values in self._before_preview:
                tensor.copy_(values)
        self._before_preview = []

    def start_next_round(self) -> None:
        registry = self._registry
        with torch.no_grad():
            for path, start in self._start.items():
                start.copy_(registry[path])
        self._before_preview = []
        self._last_round = {
            "step": registry[keys.STEP],
            "samples": registry[keys.OWN_SAMPLES],
            "workers": self._workers.count,
        }

    def state_dict(self) -> dict[str, Any]:
        outer = self._outer.state_dict()["state"] if self._outer else None
        return {"round": self._last_round, "start": self._start, "outer": outer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_round = state["round"]
        for path, start in self._start.items():
            start.copy_(state["start"].get(path, self._registry[path].detach()))
        if self._outer and state["outer"]:  # Its settings are those of the config, and not of the checkpoint.
            self._outer.load_state_dict(self._outer.state_dict() | {"state": state["outer"]})


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
