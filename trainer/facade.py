"""`Trainer`: puts a run together, and gives it its default hooks."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.arguments import Natural, conformed
from trainer.construction import construct, resolve
from trainer.data.prepare import Prepared, Wants, prepare
from trainer.errors import UsageError, at
from trainer.hooks import Checkpoint, Progress, TorchSchedule
from trainer.hooks.control import Control
from trainer.hooks.files import MetricsFile, RunFiles, summary_of
from trainer.hooks.rounds import MergeWorkers
from trainer.hooks.signals import Signals, raise_if_signalled
from trainer.hooks.validation import Validation, hook_name
from trainer.loop.assembly import assembled, freeze
from trainer.loop.schedules import FunctionSchedule, Schedule
from trainer.loop.session import Session
from trainer.names import suggestion
from trainer.networks.objective import BatchLoss, Link, Objective
from trainer.options import DistributedOptions, RunOptions
from trainer.preprocessors import Preprocessor
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.registry.views import unwrapped
from trainer.scheduling.hook import Hook
from trainer.scheduling.roster import check_name


class Trainer:
    """Trains plain PyTorch objects.

    `data` maps names to `(inputs, targets)`, a `Dataset`, a `DataLoader`, an iterable of batches,
    or a share of `train` such as 0.2. `options` are the keys of a config's `[run]` table.
    Without `out`, nothing is written to disk.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Optimizer,
        loss: Callable[[Any, Any], Tensor] | BatchLoss,
        data: Mapping[str, Any],
        *,
        out: Path | str | None = None,
        preprocess: Sequence[Preprocessor] = (),
        schedule: Mapping[str, Any] | Schedule | LRScheduler | Callable[[int, int], float] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        link: Link | None = None,
        distributed: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(network, nn.Module) or not isinstance(optimizer, Optimizer):
            given = f"{type(network).__name__} and {type(optimizer).__name__}"
            raise UsageError(f"a Trainer starts with an nn.Module and a torch optimizer, not {given}")
        self._options: RunOptions = construct(RunOptions, options, None)
        with at("distributed"):
            sharing: DistributedOptions = construct(DistributedOptions, dict(distributed or {}), None)
        self._options.compile |= "_orig_mod" in network._modules
        network, self._out = unwrapped(network), None if out is None else Path(out)
        wants = Wants.of(network, isinstance(loss, BatchLoss), self._options.batch_size)
        prepared = data if isinstance(data, Prepared) else prepare(data, preprocess, wants, self._options.seed)
        parts = assembled(network, optimizer, Objective(loss, link), prepared, self._options, sharing)
        with at("schedule"):
            factors, scheduler = _schedule(schedule, optimizer)
        self._session = Session(parts, prepared, self._options.engine, factors, self._options.threads)
        self.registry: Registry = self._session.registry
        self.registry["optimizer.clip_norm"], self.registry["optimizer.clip_value"] = (clip_norm, clip_value)
        with at("frozen"):
            freeze(self.registry, as_patterns(self._options.frozen))
        self._files, self._validations = RunFiles(), dict[str, Validation]()
        self._add_defaults(scheduler, sharing)

    def _add_defaults(self, scheduler: Hook | None, sharing: DistributedOptions) -> None:
        defaults: dict[str, Hook | None] = {"signals": Signals(), "schedule": scheduler}
        if sharing.strategy == "merge":
            with at("distributed"):
                rounds = MergeWorkers(sharing.merger, sharing.only, sharing.outer)
            defaults["merge_workers"] = rounds.scheduled(every=sharing.every or "50 steps")
        defaults["progress"] = Progress()
        if self._out is not None:
            autosave = Checkpoint(keep=3).scheduled(every=("3 min", "write", "stop"), reads=("run.edited",))
            defaults |= {"control": Control(), "autosave": autosave, "metrics": MetricsFile(), "files": self._files}
        for name, hook in defaults.items():
            if hook is not None:
                self._session.roster.add(hook, name, default=True)
        for name in self._session.sets:
            if name != "train":
                self.add_validation(name)

    @classmethod
    def from_config(
        cls, path: Path | str, overrides: Mapping[str, Any] | Sequence[str] = (), *, out: Path | str | None = None
    ) -> "Trainer":
        """`overrides` are values by their dotted keys, or texts as `--set` takes them."""
        from trainer.config.build import build
        from trainer.config.document import Config

        return build(cls, Config(Path(path), overrides), out)

    def add_hook(self, hook: Hook | Callable[[Registry], object], name: str | None = None, **options: Any) -> Hook:
        """`options` override the hook's own scheduling. A default hook's name replaces that hook."""
        return self._session.roster.add(hook, name, **options)

    def remove_hook(self, name: str) -> None:
        """Detaches and disables a hook, between two calls of `fit`."""
        self._session.roster.remove(name)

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
            runs[each].add(copy.deepcopy(scorer) if position else scorer, name, every)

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
        sets, data = self._session.sets, data or check_name(name, "a validation run")
        if data not in sets:
            raise UsageError(f"data = {data!r} is no data set; {suggestion(data, sets)}")
        validation = Validation(name, data, network, batch_size)
        self._session.roster.add(validation, hook_name(name), default=True, **options)
        validation.scorers = self._validations.get(name, validation).scorers
        self._validations[name] = validation

    def fit(self, epochs: int | None = None, steps: int | None = None, resume: bool = False) -> dict[str, Any]:
        """Trains until `epochs` or `steps` are finished in total, and returns the summary."""
        if epochs is None and steps is None:
            epochs, steps = self._options.epochs, self._options.steps
        if epochs is None and steps is None:
            raise UsageError("the run needs a length; give epochs or steps")
        limits = [
            math.inf if value is None else conformed(name, value, Natural)
            for name, value in (("steps", steps), ("epochs", epochs))
        ]
        self._session.fit(limits[0], limits[1], resume, self._out)
        raise_if_signalled(self.registry)
        return summary_of(self.registry)

    def validate(self) -> dict[str, Any]:
        """Runs every scorer on the weights as they are, and returns the scores by registry key."""
        with self._session.threaded():
            for name, hook in self._validations.items():
                if hook.enabled and hook.network in self.registry:
                    with at(f"validation run {name}"):
                        hook.score(self.registry)
        return self.registry.select("scores.**")


def _schedule(given: Any, optimizer: Optimizer) -> tuple[Schedule | None, Hook | None]:
    """Ours is a function of the step. One of torch's has state, and so is a hook."""
    if isinstance(given, Mapping):
        given = schedule_from(dict(given), optimizer, None)
    if isinstance(given, LRScheduler):
        given = TorchSchedule(given)
    if given is None or isinstance(given, Hook):
        return None, given
    if not isinstance(given, Schedule) and not callable(given):
        raise UsageError(f'{given!r} should be a table such as {{"type": "cosine"}}, a function or a torch scheduler')
    return given if isinstance(given, Schedule) else FunctionSchedule(given), None


def schedule_from(spec: dict[str, Any], optimizer: Optimizer, folder: Path | None) -> Any:
    maker = resolve("schedule", spec, folder)
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if not isinstance(maker, type):
        return lambda step, total: maker(step, total, **arguments)
    if not issubclass(maker, LRScheduler):
        return construct(maker, arguments, folder)
    every, key = arguments.pop("every", None), arguments.pop("key", None)
    hook = TorchSchedule(construct(maker, arguments, folder, optimizer), key)
    return hook.scheduled(every=every) if every else hook
