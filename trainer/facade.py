"""The `Trainer` class, which puts a run together from the user's objects and gives it its default hooks."""

import copy
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.config.build import build, distributed_options
from trainer.config.from_objects import config_from_objects
from trainer.config.resuming import check_run_belongs_to_config, origin_of_spec, resume_spec_on_all_workers
from trainer.config.spec import Overrides, RunSpec, as_toml, plain_tables, read_spec
from trainer.config.updates import named_losses, plan_updates, takes_whole_batches
from trainer.core.arguments import Count, Natural, Positive, validated
from trainer.core.construction import construct, instantiate
from trainer.core.errors import UsageError, error_context
from trainer.core.names import check_name, snake_case, suggestion
from trainer.core.notebook import CellAdditions, current_cell
from trainer.data.input_spec import InputSpec
from trainer.data.prepare import PreparedData, prepare
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.distributed.workers import Workers
from trainer.hooks import Checkpoint, Past, Progress
from trainer.hooks.control import Control
from trainer.hooks.files import Files, Metrics, summary_of
from trainer.hooks.merge_workers import MergeWorkers
from trainer.hooks.optimizer_modes import OptimizerModes, optimizers_with_modes
from trainer.hooks.signals import Signals, raise_if_signalled
from trainer.hooks.tracking import Tracker
from trainer.hooks.validation import Validation, validation_hook_name
from trainer.lightning.job import LightningJob
from trainer.networks.losses import set_balanced_weights
from trainer.networks.objective import BatchLoss, Link
from trainer.optim.schedules import Schedule
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module
from trainer.rewinding.comparing import RunDifferences, compare_runs
from trainer.rewinding.explaining import Explanation, explain
from trainer.rewinding.forking import make_fork, step_to_fork_at, warn_if_astray
from trainer.rewinding.range_test import RateCurve, find_lr
from trainer.rewinding.recorded_run import RecordedRun
from trainer.rewinding.replaying import on_first_worker, replay
from trainer.rewinding.rollback import fit_with_rollbacks
from trainer.scheduling.hook import Hook
from trainer.storage.experiments import first_format
from trainer.storage.remote import fetched_path
from trainer.storage.run_files import RunFiles
from trainer.training.builders import assemble_step, freeze, strategy_for
from trainer.training.description import Description
from trainer.training.length import RunLength
from trainer.training.options import DistributedOptions, RunOptions, seed_for
from trainer.training.profiling import Profile, profile
from trainer.training.session import Session

if TYPE_CHECKING:
    import polars


_Loss = Callable[[Any, Any], Any] | BatchLoss | str


class Trainer:
    """Trains plain PyTorch objects.

    `data` maps names to `(inputs, targets)`, a `Dataset`, a `DataLoader`, an iterable of batches,
    or a share of `train` such as 0.2. `options` are the keys of a config's `[run]` table.
    `optimizer` and `loss` may be dicts by name; `docs/losses.md` has the forms.
    Without `out`, nothing is written to disk.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer | Mapping[str, Optimizer | Mapping[str, Any]],
        loss: _Loss | Mapping[str, _Loss],
        data: Mapping[str, Any],
        *,
        out: Path | str | None = None,
        preprocess: Sequence[Preprocessor] = (),
        schedule: Mapping[str, Any] | Schedule | LRScheduler | Callable[[int, int], float] | None = None,
        clip_norm: float | Mapping[str, float] | None = None,
        clip_value: float | Mapping[str, float] | None = None,
        link: Link | Mapping[str, Link] | None = None,
        distributed: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(network, nn.Module):
            raise UsageError(
                f"a Trainer starts with an nn.Module and a torch optimizer, not a {type(network).__name__}"
            )
        out = None if out is None else fetched_path(out, "out")
        has_seed = options.get("seed") is not None
        self._options: RunOptions = construct(RunOptions, options if has_seed else options | {"seed": 0}, None)
        with error_context("distributed"):
            distribution: DistributedOptions = construct(DistributedOptions, dict(distributed or {}), None)
        if "_orig_mod" in network._modules:  # The user has applied `torch.compile` already.
            self._options.compile = True
        network = unwrap_module(network)
        self._files = None if out is None else RunFiles(out)
        losses = named_losses(loss)
        plan = plan_updates(optimizer, losses, link, schedule=schedule, clip_norm=clip_norm, clip_value=clip_value)
        workers = Workers.connect(distribution.timeout)
        if not has_seed:
            self._options.seed = workers.broadcast(seed_for(out))

        inputs = InputSpec.of(network, takes_whole_batches(losses), self._options.batch_size)
        if isinstance(data, PreparedData):
            prepared: PreparedData = data
        else:
            prepared = prepare(data, preprocess, inputs, self._options.seed, first_format(out))
        train_set = prepared.sets["train"]
        for each in losses.values():
            set_balanced_weights(each, getattr(train_set, "targets", None), train_set.labels)

        strategy = strategy_for(distribution, workers, len(plan.updates))
        step = assemble_step(network, plan.updates, prepared.sets.values(), self._options, strategy)
        self._session = Session(step, prepared, self._options, workers)
        self.registry: Registry = self._session.registry
        with error_context("frozen"):
            freeze(self.registry, as_patterns(self._options.frozen))

        self._set_names = list(prepared.sets)
        self._validations: dict[str, Any] = {}
        self._make_validation: Callable[[str, str, str, int | None], Any] = Validation
        self._additions = CellAdditions()  # what notebook cells have added, so that a cell can be run again
        self._has_metrics_hook = self._files is not None
        self._spec: RunSpec | None = None  # the config, if the run was made from one
        self._add_default_hooks(plan.schedulers, distribution)
        self._session.outputs.config = config_from_objects(self.registry, self._options, distribution)

    def _add_default_hooks(self, schedulers: Mapping[str, Hook], distribution: DistributedOptions) -> None:
        defaults: dict[str, Hook] = {"signals": Signals(), **schedulers}
        if distribution.strategy == "merge":
            defaults["merge_workers"] = _merge_workers_hook(distribution)
        if optimizers_with_modes(self.registry):
            defaults["optimizer_modes"] = OptimizerModes()
        defaults["progress"] = Progress()
        if self._files:
            autosave = Checkpoint(keep=3).scheduled(every=("3 min", "write", "stop"), reads=("run.edited",))
            defaults |= {
                "control": Control(),
                "autosave": autosave,
                "past": Past(),
                "metrics": Metrics(),
                "files": Files(),
            }
        for name, hook in defaults.items():
            self._session.hooks.add(hook, name, default=True)
        for name in self._set_names:
            if name != "train":
                self.add_validation(name)

    @classmethod
    def from_config(
        cls, path: Path | str | Mapping[str, Any] | RunSpec, overrides: Overrides = (), *, out: Path | str | None = None
    ) -> "Trainer":
        """Makes a run from a TOML file, or from its tables as a dict.

        `overrides` are values by dotted key, or texts as `--set` takes them.
        """
        out = None if out is None else fetched_path(out, "out")
        spec = read_spec(path, overrides)
        if out is not None and not current_cell():  # Outside a notebook, a run that `out` holds can only be resumed.
            spec = resume_spec_on_all_workers(spec, out, Workers.connect(distributed_options(spec).timeout))
        run, resolved = build(spec, cls, out)
        run._record_config(resolved)
        return run

    @classmethod
    def from_lightning(
        cls,
        module: nn.Module,
        train_loader: Any = None,
        validation_loader: Any = None,
        test_loader: Any = None,
        *,
        datamodule: Any = None,
        callbacks: Any = (),
        out: Path | str | None = None,
        **options: Any,
    ) -> "Trainer":
        """Makes a run of an unchanged `LightningModule`, with its loaders or a `LightningDataModule`.

        `options` are this class's own, and those of Lightning's `Trainer` that `docs/lightning.md` lists.
        """
        if datamodule is None and hasattr(train_loader, "train_dataloader"):
            datamodule, train_loader = train_loader, None
        if "_orig_mod" in getattr(module, "_modules", ()):
            module, options = unwrap_module(module), options | {"compile": True}
        loaders = {"train": train_loader, "val": validation_loader, "test": test_loader}
        job = LightningJob(
            module, loaders, datamodule, callbacks, options, None if out is None else fetched_path(out, "out")
        )
        run = cls(module, job.optimizers, job.loss, job.data, out=out, **job.options)  # type: ignore[arg-type]
        job.connect(run._session.step)
        for name in run._validations:
            run.remove_hook(validation_hook_name(name))
        run._validations = dict(job.validations())
        run._make_validation = job.validation
        scoring = {validation_hook_name(name): hook for name, hook in run._validations.items()}
        for name, hook in (scoring | job.hooks()).items():
            is_taken = name in run.registry["hooks"] or name in ("metrics", "autosave", "past", "control", "files")
            run._session.hooks.add(hook, f"{name}_callback" if is_taken else name, default=name in scoring)
        return run

    def _record_config(self, spec: RunSpec) -> None:
        """Makes the registry, the checkpoints and the run's folder say which config the run was made from."""
        self._spec = spec
        configuration = self._session.configuration
        configuration.config_facts["[initialisers]"] = _initialisers_text(spec)
        configuration.overrides = spec.overrides
        configuration.command_keys = spec.named
        outputs = self._session.outputs
        tables = plain_tables(spec.tables)
        outputs.config = tables | {"run": outputs.config["run"] | tables.get("run", {})}
        if self._files:
            # A change is accepted for one resume, and not for the later ones that use the folder's config.
            stored = read_spec(spec, {"run.accept_changes": None}) if "run.accept_changes" in spec.overrides else spec
            folder = self._files.folder
            self._files = RunFiles(folder, as_toml(stored.tables), origin_of_spec(spec, folder))

    def add_hook(self, hook: Hook | Callable[[Registry], object], name: str | None = None, **options: Any) -> Hook:
        """Attaches a hook. `options` override its own scheduling, and a default hook's name replaces that hook."""
        self._additions.remove_stale(("hook", name) if name else None, self._undo_addition)
        added = self._session.hooks.add(hook, name, **options)
        self._additions.record(("hook", added.name))
        return added

    def _undo_addition(self, kind: str, name: str, run: str = "") -> None:
        """Removes a hook or a scorer that an earlier execution of a notebook cell has added."""
        if kind == "scorer":
            self._validations[run].remove(name)
        elif name in self.registry["hooks"]:
            self._session.hooks.remove(name)

    def remove_hook(self, name: str) -> None:
        """Detaches and disables a hook, between two calls of `fit`."""
        self._session.hooks.remove(name)

    def add_scorer(
        self, scorer: Any, on: str | Sequence[str] = "validation", name: str | None = None, every: Any = None
    ) -> None:
        """Attaches a `Scorer` or a torchmetrics metric to one validation run or several."""
        runs = self._validations
        for position, each in enumerate([on] if isinstance(on, str) else on):
            if each == "train" and each not in runs:
                self.add_validation(each)
            if each not in runs:
                hint = suggestion(each, runs) if runs else "add a data set of that name"
                raise UsageError(f"on = {each!r} is no validation run; {hint}")
            self._additions.remove_stale(
                ("scorer", name or snake_case(type(scorer).__name__), each), self._undo_addition
            )
            own_scorer = copy.deepcopy(scorer) if position else scorer  # Each validation run needs its own state.
            added = runs[each].add(own_scorer, name, every)
            self._additions.record(("scorer", added, each))

    def add_validation(
        self,
        name: str,
        data: str | None = None,
        network: str = "network.self",
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        """Makes or changes a validation run: the network at a registry key, on the set `data` or `name`.

        `options` are a hook's, such as `every` and `background`.
        """
        data = data or check_name(name, "a validation run")
        if not isinstance(data, str):
            raise UsageError("data is the name of a set; put the samples in the Trainer's own data, under that name")
        if data not in self._set_names:
            raise UsageError(f"data = {data!r} is no data set; {suggestion(data, self._set_names)}")
        validation = self._make_validation(name, data, network, batch_size)
        self._session.hooks.add(validation, validation_hook_name(name), default=True, **options)
        if name in self._validations:
            validation.take_scorers(self._validations[name])
        self._validations[name] = validation

    def fit(
        self,
        epochs: int | None = None,
        steps: int | None = None,
        resume: bool | Path | str = False,
        at: int | None = None,
    ) -> dict[str, Any]:
        """Trains until `epochs` or `steps` are finished in total, and returns the summary.

        `resume=True` goes on from the newest checkpoint in `out`. With another run's folder or a checkpoint, this run
        is a fork: it is that one up to the step `at`, and trains on from there.
        """
        parent = self._parent_to_fork(resume, at)
        if resume is True and self._spec and self._files and not self.registry["run.step"]:
            check_run_belongs_to_config(self._spec, self._files.folder)
        if epochs is None and steps is None:
            epochs, steps = self._options.epochs, self._options.steps
        if epochs is None and steps is None and parent:
            steps, epochs = parent.length()
        if epochs is None and steps is None:
            raise UsageError("the run needs a length; give epochs or steps")
        step_limit = math.inf if steps is None else validated("steps", steps, Natural)
        epoch_limit = math.inf if epochs is None else validated("epochs", epochs, Natural)
        if not self._has_metrics_hook:  # It is added this late so that it takes no name from a user's hook.
            self._session.hooks.add(Metrics(), default=True)
            self._has_metrics_hook = True
        if parent and self._files:
            at = step_to_fork_at(parent, at)
            make_fork(self._session, parent, at, self._files.folder, None)
        fit_with_rollbacks(self._session, RunLength(step_limit, epoch_limit), bool(resume), self._files)
        raise_if_signalled(self.registry)
        if parent and self._files and at is not None and self._session.workers.rank == 0:
            warn_if_astray(parent, at, self._files.folder)
        return summary_of(self.registry)

    def _parent_to_fork(self, resume: Any, at: int | None) -> RecordedRun | None:
        """Returns the run that `fit` is to fork, if any."""
        if not isinstance(resume, bool | str | os.PathLike):
            raise UsageError(f"resume = {resume!r:.80} should be True, False, or the path of a run or a checkpoint")
        path = None if isinstance(resume, bool) else fetched_path(resume, "resume")
        is_own = not path or (self._files and path.resolve() == self._files.folder.resolve())
        if is_own and at is not None:
            raise UsageError(
                f"at = {at} makes a fork; give resume the folder of the run to fork, and this one another out"
            )
        if is_own:
            return None
        if not self._files or self.registry["run.step"]:
            raise UsageError("a fork is a new run; make a new Trainer for it, with a new folder as out")
        if at is not None:
            validated("at", at, Natural)
        return self._recorded(path)

    def _recorded(self, run: Path | str | None) -> RecordedRun:
        """Reads a run's folder, which is by default this one's."""
        if run is None and self._files is None:
            raise UsageError("only a run with a folder can be gone back in; give the Trainer out=, or name a run")
        path = self._files.folder if run is None and self._files else run
        record: RecordedRun = on_first_worker(self._session.workers, lambda: RecordedRun.read(path or ""))
        return record

    def replay(
        self, run: Path | str | None = None, first: int = 1, last: int | None = None, log: str | Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        """Makes the steps from `first` to `last` of a run again, and returns a row for each, with the keys in `log`.

        This `Trainer` must be built as that run was, which is by default its own. Neither is changed.
        """
        record = self._recorded(run)
        last = record.last_step if last is None else validated("last", last, Count)
        return replay(self._session, record, validated("first", first, Count), last, log)

    def explain(self, run: Path | str | None = None, at: int | None = None) -> Explanation:
        """Says what caused the trouble at the step `at` of a run, or else its failure or its worst spike.

        The result has the first `step` that went wrong, the `rows` and the `layer` at fault, and a `text`. This
        `Trainer` must be built as that run was, which is by default its own. Neither is changed.
        """
        return explain(self._session, self._recorded(run), None if at is None else validated("at", at, Count))

    def diff(self, run: Path | str, other: Path | str | None = None) -> RunDifferences:
        """Says how two runs differ, and from which step on. Given one, it compares this one's own with that."""
        return compare_runs(*map(self._recorded, (None, run) if other is None else (run, other)))

    def find_lr(self, low: float = 1e-7, high: float = 10.0, steps: int = 200) -> RateCurve:
        """Tries ever higher rates and leaves no trace. The result has the `rates`, `losses` and a `suggestion`."""
        low, high = validated("low", low, Positive), validated("high", high, Positive)
        return find_lr(self._session, low, high, validated("steps", steps, Count))

    def history(self) -> "polars.DataFrame":
        """Returns the logged values: a row for each logged step, and a column for each key."""
        import polars

        rows = self._session.outputs.metrics.rows()
        schema = None if rows else {"run.step": polars.Int64, "run.epoch": polars.Int64}
        return polars.DataFrame(rows, schema, strict=False, infer_schema_length=None)

    def describe(self, pattern: str | None = None) -> Description:
        """Makes the checks that come before step 1, and says what would run. Nothing is trained.

        The result has `layers`, `data`, `engine`, `hooks` and `keys`, and the `values` that `pattern` matches.
        """
        steps = math.inf if self._options.steps is None else self._options.steps
        epochs = math.inf if self._options.epochs is None else self._options.epochs
        return self._session.describe(steps, epochs, pattern)

    def profile(self, steps: int = 20) -> Profile:
        """Times some steps, and says where their time goes. The run is left as it was.

        The result has the `seconds` of a step, split into `data`, `passes`, `optimizer`, `hooks` and `other`, and the
        passes by `layers` and by `operations`.
        """
        options = self._options
        steps = validated("steps", steps, Count)
        length = RunLength(options.steps or math.inf, options.epochs or math.inf)

        def has_outside_effects(hook: Hook) -> bool:
            return isinstance(hook, Tracker | Progress | Signals | Control)

        return profile(self._session, steps, length, self._files is not None, has_outside_effects)

    def validate(self) -> dict[str, Any]:
        """Runs every scorer on the weights as they are, and returns the scores by registry key."""
        with self._session.torch_settings():
            for name, hook in self._validations.items():
                if hook.enabled and hook.network in self.registry:
                    with error_context(f"validation run {name}"):
                        hook.score(self.registry)
        return self.registry.select("scores.**")


def _merge_workers_hook(options: DistributedOptions) -> Hook:
    """Returns the hook that merges the workers' networks under `strategy = "merge"`."""

    def make_outer_optimizer(parameters: list[Tensor]) -> Any:
        with error_context("outer"):
            return instantiate("optimizer", dict(options.outer), None, parameters)

    with error_context("distributed"):
        hook = MergeWorkers(options.merger, options.only, make_outer_optimizer if options.outer else None)
    return hook.scheduled(every=options.every or "50 steps")


def _initialisers_text(spec: RunSpec) -> str:
    """Returns a config's initialisers as JSON, without the paths of their files, which may move."""
    rules = {}
    for pattern, rule in spec.tables.get("initialisers", {}).items():
        if isinstance(rule, dict):
            rules[pattern] = {name: value for name, value in rule.items() if name != "path"}
    return json.dumps(rules, default=str)
