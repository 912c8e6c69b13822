"""Checks gradients during a run."""

from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, RunError, UsageError, check_gradients, check_run_gradients, checked, keys, logger


class GradientCheck(Hook):
    """Runs `check_gradients` with `settings`, and publishes `shared.<name>.passed` and `.culprits`."""

    state_id = "GradientCheck"
    every = "start"
    reads = ("network.self", "loss.self", "data.train.self")

    @checked(passes_to=check_gradients)
    def __init__(self, rows: PositiveInt = 4, stop_on_failure: bool = True, **settings: Any) -> None:
        self.rows = rows
        self.stop_on_failure = stop_on_failure
        self._settings = settings

    def setup(self, registry: Registry) -> None:
        if self.background:
            raise UsageError("it seeds the generators that training uses, so it cannot run in the background")
        self.writes = (f"shared.{self.name}.passed", f"shared.{self.name}.culprits")

    def invoke(self, registry: Registry) -> None:
        report = check_run_gradients(registry, self.rows, **self._settings)
        registry[f"shared.{self.name}.passed"] = report.passed
        registry[f"shared.{self.name}.culprits"] = report.culprits
        if report.passed:
            logger.info(f"step {registry[keys.STEP]}: gradient check {report.verdict}")
        else:
            logger.bind(lines=True).error(f"step {registry[keys.STEP]}: gradient check\n{report}")
        if not report.passed and self.stop_on_failure:
            raise RunError(f"the gradient check {report.verdict}")
