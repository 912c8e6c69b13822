"""Target maximisation during a run."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, FiniteFloat, PositiveInt

from trainer import Hook, Model, Registry, UsageError, checked, fork_rng, logger, maximise, save_found

_NonNegative = Annotated[FiniteFloat, Field(ge=0)]


class Maximise(Hook):
    """Publishes `shared.<name>.success`, `.cost` and, on success, `.input`; else `.reason`.

    With several targets, success is that of all, the cost is the worst, and inputs are stacked.
    It saves `maximised/<name>-<step>.npz` in the run's folder, and with `picture` a .png too.
    """

    state_id = "Maximise"

    @checked
    def __init__(
        self,
        target: Any,
        desired_cost: _NonNegative = 0.05,
        max_steps: PositiveInt = 1024,
        attempts: PositiveInt = 2,
        lr: Annotated[FiniteFloat, Field(gt=0)] | None = None,
        optimizer: Literal["adam", "run"] = "adam",
        bounds: Literal["data", "none"] | tuple[float, float] = "data",
        l2: _NonNegative = 0.0,
        total_variation: _NonNegative = 0.0,
        input_shape: Sequence[PositiveInt] | None = None,
        network: str = "network.self",
        picture: bool = False,
    ) -> None:
        if picture and not find_spec("matplotlib"):
            raise UsageError("picture needs matplotlib; run: pip install matplotlib")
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
        with fork_rng():  # shows a wrong target before step 1
            maximise(Model.of(registry), self._target, max_steps=1, attempts=1, **self._fixed)

    def invoke(self, registry: Registry) -> None:
        names = ("desired_cost", "max_steps", "attempts", "lr", "l2", "total_variation")
        settings = {name: getattr(self, name) for name in names} | self._fixed
        seed = int(torch.randint(2**31, (), generator=self.generator))
        with fork_rng():
            found = maximise(model := Model.of(registry, self._network), self._target, seed=seed, **settings)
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
            for suffix in ("npz", "png") if self._picture else ("npz",):
                path = folder / "maximised" / f"{self.name}-{registry['run.step']:09d}.{suffix}"
                path.unlink(missing_ok=True)  # a run that went back to a checkpoint has written it before
                save_found(found, path, model)
