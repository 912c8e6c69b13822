"""Target maximisation during a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from loguru import logger

from trainer.arguments import Count, NonNegative, Positive, checked
from trainer.errors import UsageError, import_extra
from trainer.maximisation import Found, maximise, titles
from trainer.pictures import sample_grid
from trainer.randomness import private_randomness
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.storage.atomic import replacing
from trainer.storage.models import Model


class Maximise(Hook):
    """Publishes `shared.<name>.success`, `.cost` and, on success, `.input`; else `.reason`.

    With several targets, success is that of all, the cost is the worst, and inputs are stacked.
    It saves `maximised/<name>-<step>.npz` in the run's folder, and with `picture` a .png too.
    """

    @checked
    def __init__(
        self,
        target: Any,
        desired_cost: NonNegative = 0.05,
        max_steps: Count = 1024,
        attempts: Count = 2,
        lr: Positive | None = None,
        optimizer: Literal["adam", "run"] = "adam",
        bounds: Literal["data", "none"] | tuple[float, float] = "data",
        l2: NonNegative = 0.0,
        total_variation: NonNegative = 0.0,
        input_shape: Sequence[Count] | None = None,
        network: str = "network.self",
        picture: bool = False,
    ) -> None:
        if picture:
            import_extra("matplotlib", "plots")
        self.desired_cost, self.max_steps, self.attempts, self.lr = (desired_cost, max_steps, attempts, lr)
        self.l2, self.total_variation = l2, total_variation
        self._target, self._network, self._picture, self._like_run = (target, network, picture, optimizer == "run")
        self._fixed: dict[str, Any] = {"bounds": bounds, "input_shape": input_shape}
        self.reads = (network, "preprocess.self", "loss.{link,class_axis}", "data.train.{labels,shape,range}")

    def setup(self, registry: Registry) -> None:
        self.writes = tuple(f"shared.{self.name}.{key}" for key in ("success", "cost", "input", "reason"))
        if self._like_run:
            self._fixed["optimizer"] = kind = type(registry["optimizer.self"])
            if kind is torch.optim.LBFGS:
                raise UsageError('LBFGS cannot keep an input in bounds; use optimizer = "adam"')
        with private_randomness():  # shows a wrong target before step 1
            maximise(Model.of(registry), self._target, max_steps=1, attempts=1, **self._fixed)

    def invoke(self, registry: Registry) -> None:
        names = ("desired_cost", "max_steps", "attempts", "lr", "l2", "total_variation")
        settings = {name: getattr(self, name) for name in names} | self._fixed
        seed = int(torch.randint(2**31, (), generator=self.generator))
        with private_randomness():
            found = maximise(Model.of(registry, self._network), self._target, seed=seed, **settings)
        success, cost, given, reason = self.writes
        failures = [f"{each.target}: {each.reason}" for each in found if not each.success]
        registry[success], registry[cost] = not failures, max(each.cost for each in found)
        if (stale := given if failures else reason) in registry:
            del registry[stale]
        if failures:
            registry[reason] = "; ".join(failures)
            logger.info(f"step {registry['run.step']}: hook {self.name}: {failures[0]}")
        else:
            registry[given] = torch.stack([each.input for each in found]) if len(found) > 1 else found[0].input
        if folder := registry["run.folder"]:
            self._save(found, folder / "maximised" / f"{self.name}-{registry['run.step']:09d}")

    def _save(self, found: list[Found], stem: Path) -> None:
        arrays: dict[str, Any] = {
            key: np.stack([getattr(each, key) for each in found])
            for key in ("input", "network_input", "success", "cost", "target")
        }
        with replacing(stem.with_suffix(".npz")) as partial, partial.open("wb") as file:
            np.savez(file, title=titles(found), **arrays)
        if self._picture:
            with replacing(stem.with_suffix(".png")) as partial:
                sample_grid(arrays["network_input"], titles(found)).savefig(partial, format="png")
