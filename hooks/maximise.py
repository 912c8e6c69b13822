"""Target maximisation during a run."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, FiniteFloat, PositiveInt

from trainer import Hook, Model, Registry, UsageError, checked, fork_rng, keys, logger, maximise, save_found

_NonNegative = Annotated[FiniteFloat, Field(ge=0)]


class Maximise(Hook):
    """Searches for an input that gives `target`, and publishes `shared.<name>.success`, `.cost` and `.input`.

    After a failure, `.reason` takes the place of `.input`. With several targets, success is that of all, the cost is
    the worst, and inputs are stacked. It saves `maximised/<name>-<step>.npz` in the run's folder, and with `picture`
    a .png too.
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
        self.desired_cost = desired_cost
        self.max_steps = max_steps
        self.attempts = attempts
        self.lr = lr
        self.l2 = l2
        self.total_variation = total_variation
        self._target = target
        self._network = network
        self._picture = picture
        self._uses_run_optimizer = optimizer == "run"
        self._fixed: dict[str, Any] = {"bounds": bounds, "input_shape": input_shape}
        self.reads = (
            network,
            "preprocess.self",
            "loss.{link,class_axis}",
            "data.train.{labels,shape,range}",
            "run._outputs",
        )

    def setup(self, registry: Registry) -> None:
        self.writes = tuple(f"shared.{self.name}.{key}" for key in ("success", "cost", "input", "reason"))
        if self._uses_run_optimizer:
            self._fixed["optimizer"] = kind = type(registry["optimizer.self"])
            if kind is torch.optim.LBFGS:
                raise UsageError('LBFGS cannot keep an input in bounds; use optimizer = "adam"')
        with fork_rng():  # One step of the search shows a wrong target before training starts.
            maximise(Model.of(registry), self._target, max_steps=1, attempts=1, **self._fixed)

    def invoke(self, registry: Registry) -> None:
        names = ("desired_cost", "max_steps", "attempts", "lr", "l2", "total_variation")
        settings = {name: getattr(self, name) for name in names} | self._fixed
        seed = int(torch.randint(2**31, (), generator=self.generator))
        with fork_rng():
            model = Model.of(registry, self._network)
            found = maximise(model, self._target, seed=seed, **settings)
        success_key, cost_key, input_key, reason_key = self.writes
        failures = [f"{each.target}: {each.reason}" for each in found if not each.success]
        registry[success_key] = not failures
        registry[cost_key] = max(each.cost for each in found)
        stale_key = input_key if failures else reason_key
        if stale_key in registry:
            del registry[stale_key]
        if failures:
            registry[reason_key] = "; ".join(failures)
            logger.info(f"step {registry[keys.STEP]}: hook {self.name}: {failures[0]}")
        else:
            registry[input_key] = torch.stack([each.input for each in found]) if len(found) > 1 else found[0].input
        if folder := registry[keys.FOLDER]:
            suffixes = ("npz", "png") if self._picture else ("npz",)
            for suffix in suffixes:
                path = folder / "maximised" / f"{self.name}-{registry[keys.STEP]:09d}.{suffix}"
                path.unlink(missing_ok=True)  # A run that went back to a checkpoint has written it before.
                save_found(found, path, model)
