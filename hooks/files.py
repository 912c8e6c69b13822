"""The hooks that write a run folder's log, metrics, summary and model."""

from contextlib import ExitStack, suppress
from typing import Any

from trainer import Hook, Registry, RunError, logger, save_model
from trainer.hooks.signals import has_failed

_INNER = (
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
    values = registry.plain("{run.**,train.epoch_loss,scores.**,shared.**}")
    return {
        path: value
        for path, value in values.items()
        if path.removeprefix("run.") not in _INNER and (path, value) != ("run.threshold", None)
    }


def first_open_step(registry: Registry) -> int:
    """Returns the first step whose line of metrics may still gain values: this one, or one that is being scored."""
    awaited = registry["run.awaited_step"]
    return int(registry["run.step"] if awaited is None else awaited)


class Files(Hook):
    state_id = "RunFiles"
    every = ("start", "resume", "finish")
    priority = 110

    def setup(self, registry: Registry) -> None:
        self._stack, self._has_model = ExitStack(), False
        if files := registry["run.files"]:
            self._stack.enter_context(files.logging())

    def invoke(self, registry: Registry) -> None:
        if (files := registry["run.files"]) is None:
            return
        if registry["run.phase"] == "finish":
            save_model(registry, files.model)
            self._has_model = True
            if diagnostics := registry["run.diagnostics"].compute():
                files.write_diagnostics(diagnostics)
            files.check_saved()
            registry["run.metrics"].check_written()
            files.write_summary(summary_of(registry))
        else:
            files.begin()
            setup = {"config": registry["run.config"], "hooks": registry["run.hook_table"]()}
            step = registry["run.step"] if "resume" in registry["run.due"] else None
            files.write_setup(setup | registry.plain("run.{total_steps,total_epochs,engine}"), step)
            logger.info(f"run folder: {files.folder}")

    def teardown(self, registry: Registry) -> None:
        with self._stack:
            if (files := registry["run.files"]) and has_failed(registry):
                logger.trace(f"the run failed: {registry['run.failure']}")
                with suppress(RunError):
                    files.write_summary(summary_of(registry))  # first, since it tells a resume whose model that is
                try:
                    self._keep_weights(registry, files)
                except RunError as error:
                    logger.error(f"the failed run's weights were not kept: {error}")

    def _keep_weights(self, registry: Registry, files: Any) -> None:
        if self._has_model:
            return
        if registry["run.exported"] and not registry["run.find_non_finite"]():
            save_model(registry, files.model)
        if registry["run.step"] and not registry["run.exported"]:  # not the state of a whole moment
            save_model(registry, files.checkpoint("failed", registry["run.step"], resumable=False))


class Metrics(Hook):
    """Gives `run.metrics` each new score, logged value and plain shared one, and the end of each epoch and the run."""

    state_id = "MetricsFile"
    every = ("write", "1 epoch", "5 s", "start", "resume", "stop")
    priority = 100
    reads = ("scores.**", "run.logged")

    def setup(self, registry: Registry) -> None:
        log = self._log = registry["run.metrics"]
        self._rates = ["optimizers.*.current_lr"] * (len(registry["optimizers"]) > 1)

        def note(path: str) -> None:
            if not path.startswith(("scores.", "shared.", "run.logged")):
                return
            phase, value = registry["run.phase"], registry.get(path)
            if phase in ("setup", "finish") or value is None:
                return
            if path != "run.logged":
                value = registry.select(path + ".**") if isinstance(value, dict) else {path: value}
            late, step = registry["run.late"].get(path), registry["run.step"] + (phase not in ("update", "stop"))
            log.add(*((late.step, late.epoch) if late else (step, registry["run.epoch"])), value)

        self._stack = ExitStack()
        self._stack.callback(registry.subscribe(note))

    def invoke(self, registry: Registry) -> None:
        step = registry["run.step"]
        if (has_ended := "1 epoch" in registry["run.due"]) or ("stop" in registry["run.due"] and step):
            values = registry.select(["run.epoch", "train.*", "optimizer.current_lr", *self._rates])
            left_out = ("train.losses",) if has_ended else ("train.losses", "train.epoch_loss")
            self._log.add(step, 0, {path: value for path, value in values.items() if path not in left_out})
        self._log.flush(first_open_step(registry), may_wait=registry["run.phase"] == "update")

    def teardown(self, registry: Registry) -> None:
        self._stack.close()
        if registry["run.failure"] and registry["run.phase"] != "setup":
            self._log.flush(0)

    def state_dict(self) -> dict[str, Any]:
        return self._log.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._log.load_state_dict(state)
