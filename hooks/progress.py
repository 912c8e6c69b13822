"""The hook that shows how the run is going."""

from time import monotonic

from pydantic import NonNegativeFloat

from trainer import Hook, Registry, checked, keys, logger
from trainer.hooks import priorities
from trainer.hooks.progress_bars import NotebookBar, TerminalBar, open_progress_bar


class Progress(Hook):
    """Shows a live bar on a terminal or in a notebook. Elsewhere, it logs a line at most once in `seconds`."""

    state_id = "Progress"
    is_passive = True
    every = ("0.25 s", "1 epoch")
    always = ("start", "resume", "pause", "continue", "finish")
    priority = priorities.PROGRESS
    reads = ("train.loss", "scores.**")

    @checked
    def __init__(self, seconds: NonNegativeFloat = 5.0) -> None:
        self.seconds = seconds
        self._bar: TerminalBar | NotebookBar | None = None
        self._fit_began = 0.0
        self._logged_at = 0.0
        # The speed is measured from here, which is the start of the fit or the end of the last pause.
        self._began = 0.0
        self._first_step = 0
        self._first_samples = 0
        self._first_epoch = 0

    def invoke(self, registry: Registry) -> None:
        due = registry[keys.DUE]
        now = monotonic()
        if {"start", "resume", "continue"} & set(due) or not self._began:
            if "continue" not in due:
                self._fit_began = now
            self._restart(registry, now)
        elif "finish" in due:
            self._finish(registry, now)
        elif "1 epoch" in due:
            self._log_line(registry, now, at_epoch_end=True)
        else:
            self._update_bar(registry, now)
            self._log_line(registry, now, at_epoch_end=False)

    def teardown(self, registry: Registry) -> None:
        if self._bar:
            self._bar.close()
        self._bar = None

    def _restart(self, registry: Registry, now: float) -> None:
        self._began = self._logged_at = now
        self._first_step = registry[keys.STEP]
        self._first_samples = registry[keys.SAMPLES]
        self._first_epoch = registry[keys.EPOCH]
        self._bar = self._bar or open_progress_bar()

    def _finish(self, registry: Registry, now: float) -> None:
        self._update_bar(registry, now)
        self.teardown(registry)
        exported = f"; the model is {registry[keys.EXPORTED]}" if registry[keys.EXPORTED] else ""
        took = f"{now - self._fit_began:.1f} s"
        logger.info(f"{registry[keys.STOP_REASON]}, at step {registry[keys.STEP]:,} after {took}{exported}")
        logger.info("  ".join(_score_texts(registry)))

    def _update_bar(self, registry: Registry, now: float) -> None:
        if self._bar:
            position = [*_position_texts(registry), *self._speed_texts(registry, now)]
            self._bar.show(registry[keys.STEP], registry[keys.TOTAL_STEPS], position, _score_texts(registry))

    def _log_line(self, registry: Registry, now: float, at_epoch_end: bool) -> None:
        """Logs a line if there is no bar and it is time for one. Each epoch's line goes at least to log.txt."""
        # Lines are best at an epoch's end, where the scores are fresh.
        wait = self.seconds if at_epoch_end else 4 * self.seconds
        is_first_epoch = at_epoch_end and registry[keys.EPOCH] == self._first_epoch + 1
        is_time = is_first_epoch or now - self._logged_at >= wait
        is_shown = is_time and not self._bar and not registry[keys.PAUSED]
        if is_shown or at_epoch_end:
            texts = [*_position_texts(registry), *_score_texts(registry), *self._speed_texts(registry, now)]
            logger.log("INFO" if is_shown else "TRACE", "  ".join(texts))
        if is_shown:
            self._logged_at = now

    def _speed_texts(self, registry: Registry, now: float) -> list[str]:
        """Returns the samples per second and the time left, as far as they are known."""
        if registry[keys.PAUSED]:
            return ["paused"]
        step = registry[keys.STEP]
        steps_made = step - self._first_step
        if not steps_made:
            return []
        seconds = max(now - self._began, 1e-9)
        texts = [f"{(registry[keys.SAMPLES] - self._first_samples) / seconds:,.0f} samples/s"]
        total = registry[keys.TOTAL_STEPS]
        if total and total > step:
            texts.append(f"{_format_duration((total - step) * seconds / steps_made)} left")
        return texts


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def _position_texts(registry: Registry) -> list[str]:
    """Returns texts such as "epoch 1/50" and "step 5/250"."""
    counts = (
        ("epoch", registry[keys.EPOCH], registry[keys.TOTAL_EPOCHS]),
        ("step", registry[keys.STEP], registry[keys.TOTAL_STEPS]),
    )
    return [f"{unit} {done:,}/{total:,}" if total else f"{unit} {done:,}" for unit, done, total in counts]


def _score_texts(registry: Registry) -> list[str]:
    """Returns a text for the epoch's loss, for each of its parts, and for each score that is a number."""
    values = {"loss": registry.get("train.epoch_loss")}
    for path, value in registry.select("train.*").items():
        if path not in ("train.loss", "train.epoch_loss") and not path.startswith(("train.grad_norm", "train.max_")):
            values[path.removeprefix("train.")] = value
    values |= registry.select("scores.**")
    numbers = {key.removeprefix("scores."): value for key, value in values.items() if isinstance(value, int | float)}
    return [f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in numbers.items()]
