"""The hooks that write a run folder's log, metrics, summary and model."""

from contextlib import ExitStack, suppress
from typing import Any

from trainer import Hook, Registry, RunError, keys, logger, save_model
from trainer.hooks import priorities
from trainer.hooks.signals import has_failed

_NOT_IN_SUMMARY = (  # under `run`
    "due",
    "condition_keys",
    "late",
    "saves",
    "logged",
    "edited",
    "phase",
    "awaited_step",
    "own_samples",
    "files",
    "loss_name",
    "sweep",
    "steps_per_epoch",
)


def summary_of(registry: Registry) -> dict[str, Any]:
    """Returns the values of summary.json, which are also what `fit` returns."""
    values = registry.plain("{run.**,train.epoch_loss,scores.**,shared.**}")
    return {
        path: value
        for path, value in values.items()
        if path.removeprefix("run.") not in _NOT_IN_SUMMARY and (path, value) != ("run.threshold", None)
    }


def first_open_step(registry: Registry) -> int:
    """Returns the first step whose line of metrics may still gain values: this one, or one that is being scored."""
    awaited = registry[keys.AWAITED_STEP]
    return registry[keys.STEP] if awaited is None else awaited


class Files(Hook):
    """Writes the log and the run's setup from the start, and the model and the summary at the end."""

    state_id = "RunFiles"
    is_passive = True
    every = ("start", "resume", "finish")
    priority = priorities.RUN_FILES

    def setup(self, registry: Registry) -> None:
        self._stack = ExitStack()
        self._has_model = False
        if files := registry[keys.FILES]:
            self._stack.enter_context(files.logging())

    def invoke(self, registry: Registry) -> None:
        if (files := registry[keys.FILES]) is None:
            return
        if registry[keys.PHASE] == "finish":
            save_model(registry, files.model)
            self._has_model = True
            if diagnostics := registry[keys.DIAGNOSTICS].compute():
                files.write_diagnostics(diagnostics)
            files.check_saved()
            registry[keys.METRICS].check_written()
            files.write_summary(summary_of(registry))
            files.wait_for_uploads()
        else:
            files.begin()
            if seen := getattr(registry[keys.data("train")], "seen", None):
                with files.writing(seen.FILE) as path:
                    seen.write(path)
            setup = {"config": registry[keys.CONFIG], "hooks": registry[keys.HOOK_TABLE]()}
            resumed_at = registry[keys.STEP] if "resume" in registry[keys.DUE] else None
            files.write_setup(setup | registry.plain("run.{total_steps,total_epochs,engine}"), resumed_at)
            logger.info(f"run folder: {files.folder}")

    def teardown(self, registry: Registry) -> None:
        with self._stack:
            if has_failed(registry):
                self._record_failure(registry)

    def _record_failure(self, registry: Registry) -> None:
        """Writes the summary of a failed run, and keeps its weights."""
        if (files := registry[keys.FILES]) is None:
            return
        logger.trace(f"the run failed: {registry[keys.FAILURE]}")
        with suppress(RunError):
            files.write_summary(summary_of(registry))  # It comes first, as it tells a resume whose model that is.
        if self._has_model:
            return
        step = registry[keys.STEP]
        try:
            if registry[keys.EXPORTED]:
                if not registry[keys.FIND_NON_FINITE]():
                    save_model(registry, files.model)
            elif step:  # The run may have failed inside a step, so this is not a state to resume from.
                save_model(registry, files.checkpoint("failed", step, resumable=False))
        except RunError as error:
            logger.error(f"the failed run's weights were not kept: {error}")


class Metrics(Hook):
    """Adds to metrics.jsonl each new score, logged value and plain shared value, and a line at each epoch's end."""

    state_id = "MetricsFile"
    is_passive = True
    every = ("write", "1 epoch", "5 s", "start", "resume", "stop")
    priority = priorities.METRICS
    reads = ("scores.**", "run.logged")

    def setup(self, registry: Registry) -> None:
        log = self._log = registry[keys.METRICS]
        self._epoch_keys = ["run.epoch", "train.*", "optimizer.current_lr"]
        if len(registry["optimizers"]) > 1:
            self._epoch_keys.append("optimizers.*.current_lr")

        def log_write(path: str) -> None:
            if not path.startswith(("scores.", "shared.", "run.logged")):
                return
            phase = registry[keys.PHASE]
            value = registry.get(path)
            if phase in ("setup", "finish") or value is None:
                return
            is_last_score = phase == "stop" and path.startswith("scores.") and not registry[keys.LATE].get(path)
            if is_last_score and any(path in row for row in log.rows(registry[keys.STEP])):
                return  # A hook has changed the weights at the end. The curve keeps what the step had scored.
            if path == "run.logged":
                values = value
            elif isinstance(value, dict):
                values = registry.select(path + ".**")
            else:
                values = {path: value}
            if late := registry[keys.LATE].get(path):
                log.add(late.step, late.epoch, values)
            else:
                is_inside_step = phase not in ("update", "stop")  # `run.step` does not count that step yet.
                log.add(registry[keys.STEP] + is_inside_step, registry[keys.EPOCH], values)

        self._stack = ExitStack()
        self._stack.callback(registry.subscribe(log_write))

    def invoke(self, registry: Registry) -> None:
        step = registry[keys.STEP]
        due = registry[keys.DUE]
        epoch_has_ended = "1 epoch" in due
        if epoch_has_ended or ("stop" in due and step):
            values = registry.select(self._epoch_keys)
            left_out = ("train.losses",) if epoch_has_ended else ("train.losses", "train.epoch_loss")
            self._log.add(step, 0, {path: value for path, value in values.items() if path not in left_out})
        self._log.flush(first_open_step(registry), may_wait=registry[keys.PHASE] == "update")

    def teardown(self, registry: Registry) -> None:
        self._stack.close()
        if registry[keys.FAILURE] and registry[keys.PHASE] != "setup":
            self._log.flush(0)

    def state_dict(self) -> dict[str, Any]:
        return self._log.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log.load_state_dict(state)
