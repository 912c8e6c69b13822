"""Shows how the run is going."""

from time import monotonic

from pydantic import NonNegativeFloat

from trainer import Hook, Registry, checked, logger
from trainer.hooks.displays import Notebook, Terminal, open_display


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"


class Progress(Hook):
    """A live display on a terminal or in a notebook. Elsewhere, a log line at most once in `seconds`."""

    state_id = "Progress"
    every = ("0.25 s", "1 epoch")
    always = ("start", "resume", "pause", "continue", "finish")
    priority = 120
    reads = ("train.loss", "scores.**")

    @checked
    def __init__(self, seconds: NonNegativeFloat = 5.0) -> None:
        self.seconds = seconds
        self._live: Terminal | Notebook | None = None
        self._fit_began = self._began = self._logged_at = 0.0  # `_began` restarts after a pause
        self._from = (0, 0, 0)  # step, samples and epoch at `_began`

    def invoke(self, registry: Registry) -> None:
        due, now = registry["run.due"], monotonic()
        if {"start", "resume", "continue"} & set(due) or not self._began:
            self._began = self._logged_at = now
            self._fit_began = self._fit_began if "continue" in due else now
            self._from = (registry["run.step"], registry["run.samples"], registry["run.epoch"])
            self._live = self._live or open_display()
            return
        if "finish" in due:
            self._show(registry, now)
            self.teardown(registry)
            exported = f"; the model is {registry['run.exported']}" if registry["run.exported"] else ""
            took = f"{now - self._fit_began:.1f} s"
            logger.info(f"{registry['run.stop_reason']}, at step {registry['run.step']:,} after {took}{exported}")
            logger.info("  ".join(self._scores(registry)))
            return
        if "1 epoch" not in due:
            self._show(registry, now)
        # Lines are best at an epoch's end, where the scores are fresh.
        is_first = "1 epoch" in due and registry["run.epoch"] == self._from[2] + 1
        waited = now - self._logged_at >= self.seconds * (1 if "1 epoch" in due else 4)
        is_shown = not self._live and not registry["run.paused"] and (is_first or waited)
        if is_shown or "1 epoch" in due:
            line = "  ".join([*self._place(registry), *self._scores(registry), *self._pace(registry, now)])
            logger.log("INFO" if is_shown else "TRACE", line)
            self._logged_at = now if is_shown else self._logged_at

    def _place(self, registry: Registry) -> list[str]:
        parts = []
        for unit in ("epoch", "step"):
            total = registry[f"run.total_{unit}s"]
            parts.append(f"{unit} {registry[f'run.{unit}']:,}" + (f"/{total:,}" if total else ""))
        return parts

    def _scores(self, registry: Registry) -> list[str]:
        values = {"loss": registry.get("train.epoch_loss")}
        parts = registry.select("train.*").items()
        values |= {key[6:]: v for key, v in parts if key[6:] not in ("loss", "epoch_loss")} | registry.select(
            "scores.**"
        )
        numbers = {key.removeprefix("scores."): v for key, v in values.items() if isinstance(v, int | float)}
        return [
            f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in numbers.items()
        ]

    def _pace(self, registry: Registry, now: float) -> list[str]:
        steps, total = registry["run.step"] - self._from[0], registry["run.total_steps"]
        if registry["run.paused"] or not steps:
            return ["paused"] * registry["run.paused"]
        spent = max(now - self._began, 1e-9)
        pace = [f"{(registry['run.samples'] - self._from[1]) / spent:,.0f} samples/s"]
        return pace + (
            [f"{_clock((total - registry['run.step']) * spent / steps)} left"]
            if total and total > registry["run.step"]
            else []
        )

    def _show(self, registry: Registry, now: float) -> None:
        if self._live:
            place = [*self._place(registry), *self._pace(registry, now)]
            self._live.show(registry["run.step"], registry["run.total_steps"], place, self._scores(registry))

    def teardown(self, registry: Registry) -> None:
        if self._live:
            self._live.close()
        self._live = None
