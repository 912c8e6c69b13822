"""The `merge` strategy: workers train apart, and merge their networks in rounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer import Hook, Registry, UsageError, intervals
from trainer.mergers import Merger, MultiMerger, as_merger


class MergeWorkers(Hook):
    """By default, averages all layers by the samples that each worker saw in the round.

    `outer` makes an optimizer of some parameters. That optimizer takes the round's merged change as
    its gradient (DiLoCo; Douillard et al., 2023).
    """

    state_id = "MergeWorkers"
    scope = "worker"
    priority = -1000
    always = ("resume", "stop")
    reads = writes = ("network.self",)

    def __init__(
        self,
        merger: Merger | str | Mapping[str, Any] | None = None,
        only: str | Sequence[str] | None = None,
        outer: Callable[[list[Tensor]], torch.optim.Optimizer] | None = None,
    ) -> None:
        self._by_samples, self._merger, self._make_outer = (merger is None, as_merger(merger, only), outer)
        self._round = {"step": 0, "samples": 0, "workers": 0}  # when the last one ended
        self._start: dict[str, Tensor] = {}  # the weights then, if a merger or `outer` needs them
        self._outer: torch.optim.Optimizer | None = None
        self._own: list[tuple[Tensor, Tensor]] = []  # this worker's tensors, during a preview

    def setup(self, registry: Registry) -> None:
        self._registry, self._workers = registry, registry["run.workers"]
        if self.when or any(i.unit not in ("steps", "epochs") for i in intervals(self.every)):
            raise UsageError(f'every = {self.every!r}: rounds are counted in steps or epochs, such as "50 steps"')
        count, rules = self._workers.count, self._merger.rules()
        for _, merger in rules:
            merger.base = registry
        # One worker merges nothing, but its patterns are checked all the same.
        planner = self._merger if count > 1 else MultiMerger({pattern: Merger() for pattern, _ in rules})
        plan = planner.plan(*[registry] * max(2, count))
        self._plan = {path: plan[path] for path in {id(registry[path]): path for path in plan}.values()}
        self._round["workers"] = self._round["workers"] or count
        if not self._start and (self._make_outer or any(merger.needs_base for merger in plan.values())):
            self._start = {path: _at_least_float32(registry[path]).clone() for path in self._plan}
        for _, merger in rules:
            merger.base = Registry(dict(self._start))
        if self._make_outer and self._outer is None:
            self._outer = self._make_outer([t for p, t in self._start.items() if isinstance(registry[p], nn.Parameter)])
        self._workers.rounds = self

    def teardown(self, registry: Registry) -> None:
        self._workers.rounds = None
        del self._registry

    def invoke(self, registry: Registry) -> None:
        has_new_workers = self._round["workers"] != self._workers.count
        if not has_new_workers and ("resume" in registry["run.due"] or self.is_merged()):
            return
        with torch.no_grad():
            merged = self._merged()
            if self._outer:
                learnt = [path for path in merged if isinstance(registry[path], nn.Parameter)]
                self._outer.zero_grad()
                for path in learnt:
                    self._start[path].grad = self._start[path] - merged[path]
                self._outer.step()
                merged |= {path: self._start[path] for path in learnt}
            for path, tensor in merged.items():
                registry[path].copy_(tensor)
        self.go_on(keep=True)

    def _merged(self) -> dict[str, Tensor]:
        registry, workers = self._registry, self._workers
        own = {path: registry[path] for path in self._plan}
        own = {p: _at_least_float32(t) for p, t in own.items() if t.requires_grad or not isinstance(t, nn.Parameter)}
        if workers.count == 1:
            return {path: tensor.clone() for path, tensor in own.items()}
        merged: dict[str, Tensor] = {}
        for merger in dict.fromkeys(self._plan[path] for path in own):
            mine = {path: tensor for path, tensor in own.items() if self._plan[path] is merger}
            if (shares := merger.shares(workers.count)) is not None:
                samples = registry["run.own_samples"] - self._round["samples"] + self.is_merged()
                merged |= self._mean(mine, samples if self._by_samples else shares[workers.rank])
                continue
            everyone = [{p: t.to(mine[p].device) for p, t in each.items()} for each in workers.gather(mine)]
            MultiMerger({tuple(mine): merger}).merge(*(Registry(dict(each)) for each in everyone))
            merged |= everyone[0]
        return merged

    def _mean(self, tensors: dict[str, Tensor], weight: float) -> dict[str, Tensor]:
        """One flat all-reduce, whose last element sums the weights."""
        flat = torch.cat([*(t.reshape(-1) for t in tensors.values()), next(iter(tensors.values())).new_ones(1)])
        self._workers.add_up(flat.mul_(weight) if weight else flat.zero_())
        parts = flat[:-1].div_(flat[-1]).split([tensor.numel() for tensor in tensors.values()])
        return {path: part.view(tensor.shape) for (path, tensor), part in zip(tensors.items(), parts, strict=True)}

    def is_merged(self) -> bool:
        return bool(self._round["step"] == self._registry["run.step"])

    def next_step(self) -> float:
        step = self._registry["run.step"]
        return min(
            (step + i.size - step % i.size for i in intervals(self.every) if i.unit == "steps"), default=math.inf
        )

    def preview(self) -> None:
        registry, network = self._registry, self._registry["network.self"]
        covered = {id(registry[path]) for path in self._plan}
        rest = [t for t in (*network.parameters(), *network.buffers()) if id(t) not in covered]
        with torch.no_grad():
            merged = {} if self.is_merged() else self._merged()
            self._own = [(tensor, tensor.clone()) for tensor in (*map(registry.get, merged), *rest)]
            for path, tensor in merged.items():
                registry[path].copy_(tensor)
        self._workers.copy_from_first(rest)

    def go_on(self, keep: bool) -> None:
        registry = self._registry
        with torch.no_grad():
            for tensor, own in () if keep else self._own:
                tensor.copy_(own)
            for path, start in self._start.items() if keep else ():
                start.copy_(registry[path])
        self._own = []
        if keep:
            self._round = {
                "step": registry["run.step"],
                "samples": registry["run.own_samples"],
                "workers": self._workers.count,
            }

    def state_dict(self) -> dict[str, Any]:
        return {"round": self._round, "start": self._start, "outer": self._outer and self._outer.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._round = state["round"]
        for path, start in self._start.items():
            start.copy_(state["start"].get(path, self._registry[path].detach()))
        if self._outer and state["outer"]:  # its settings stay as they are configured now
            self._outer.load_state_dict(self._outer.state_dict() | {"state": state["outer"]})


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
